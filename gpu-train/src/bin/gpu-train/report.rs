//! The result of a run, for people or as JSON.

use std::io::{self, Write};

use gpu_tensor::{ByteSize, Device, DeviceKind, Parameter};
use gpu_train::{Checksum, History, Result, checksum};
use serde::Serialize;

/// A dry run computes nothing, so it has only its steps and its memory to report.
#[derive(Serialize)]
pub struct Report {
    device: String,
    steps: usize,
    seconds: f64,
    peak_live_bytes: usize,
    peak_reserved_bytes: usize,
    #[serde(flatten)]
    learned: Option<Learned>,
}

#[derive(Serialize)]
struct Learned {
    first_loss: f32,
    final_loss: f32,
    held_out_loss: f64,
    checksum: Checksum,
    sample: String,
    losses: Vec<f32>,
}

impl Report {
    pub fn new(
        device: &Device,
        parameters: &[Parameter],
        History { losses, elapsed, .. }: History,
        held_out_loss: f64,
        sample: &str,
    ) -> Result<Self> {
        let (memory, steps) = (device.memory(), losses.len());
        let learned = match (losses.first(), losses.last()) {
            (Some(&first_loss), Some(&final_loss)) if device.kind() != DeviceKind::DryRun => {
                let checksum = checksum(parameters.iter().map(Parameter::tensor))?;
                let sample = printable(sample);
                Some(Learned { first_loss, final_loss, held_out_loss, checksum, sample, losses })
            }
            _ => None,
        };
        Ok(Self {
            device: device.to_string(),
            steps,
            seconds: elapsed.as_secs_f64(),
            peak_live_bytes: memory.peak_live,
            peak_reserved_bytes: memory.peak_reserved,
            learned,
        })
    }

    pub fn write(&self, json: bool, out: &mut impl Write) -> io::Result<()> {
        if json {
            return writeln!(out, "{}", serde_json::to_string(self)?);
        }
        let Self { steps, seconds, .. } = self;
        let (plural, peak) = (if *steps == 1 { "" } else { "s" }, ByteSize(self.peak_live_bytes));
        writeln!(out, "{steps} step{plural} in {seconds:.1} s, with a peak of {peak}")?;
        if let Some(Learned { first_loss, final_loss, held_out_loss, sample, .. }) = &self.learned {
            writeln!(out, "training loss: {first_loss:.3} at first, {final_loss:.3} at last")?;
            writeln!(out, "held-out loss: {held_out_loss:.3}")?;
            if !sample.is_empty() {
                writeln!(out, "\n{sample}")?;
            }
        }
        Ok(())
    }
}

/// Replaces the characters that a terminal would obey: controls, and changes of direction.
fn printable(text: &str) -> String {
    let is_obeyed = |c: char| match c {
        '\n' | '\t' => false,
        '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => true,
        _ => c.is_control(),
    };
    text.replace(is_obeyed, "\u{fffd}")
}
