//! Progress on standard error: a bar on a terminal, and plain lines anywhere else.

use std::io::{self, Write};
use std::time::{Duration, Instant};

use gpu_tensor::{ByteSize, Device};
use indicatif::{ProgressBar, ProgressStyle};

const REDRAW_EVERY: Duration = Duration::from_millis(100);
/// How many plain lines follow that of the first step, unless they would be over a minute apart.
const LINES: usize = 10;
const LONGEST_SILENCE: Duration = Duration::from_secs(60);

pub(super) struct Progress {
    device: Device,
    steps: usize,
    bar: ProgressBar,
    /// When it last reported, and how many losses there were by then.
    reported: (Instant, usize),
}

impl Progress {
    pub fn new(device: &Device, done: usize, steps: usize) -> Self {
        let style = ProgressStyle::with_template("{wide_bar} {pos}/{len}  {msg}  {eta} left")
            .unwrap_or_else(|_| ProgressStyle::default_bar());
        let bar = ProgressBar::new(steps as u64).with_style(style).with_position(done as u64);
        bar.reset_eta();
        Self { device: device.clone(), steps, bar, reported: (Instant::now(), 0) }
    }

    /// Takes every loss so far, and shows the mean of those that it has not yet shown.
    pub fn update(&mut self, done: usize, losses: &[f32]) {
        let elapsed = self.reported.0.elapsed();
        let due = match self.bar.is_hidden() {
            true => done.is_multiple_of(self.steps.div_ceil(LINES)) || elapsed >= LONGEST_SILENCE,
            false => elapsed >= REDRAW_EVERY,
        };
        if !(due || losses.len() == 1 || done == self.steps) {
            return;
        }
        let recent = &losses[self.reported.1..];
        let loss = recent.iter().sum::<f32>() / recent.len() as f32;
        let speed = recent.len() as f64 / elapsed.as_secs_f64();
        let memory = self.device.memory();
        let (peak, limit) = (ByteSize(memory.peak_live), ByteSize(memory.limit));
        let status = format!("loss {loss:.3}  {speed:.1} steps/s  peak {peak} of {limit}");
        if self.bar.is_hidden() {
            self.note(&format!("step {done}/{}  {status}", self.steps));
        } else {
            self.bar.set_position(done as u64);
            self.bar.set_message(status);
        }
        self.reported = (Instant::now(), losses.len());
    }

    /// Writes a line above the bar. Training goes on whether or not anyone is listening.
    pub fn note(&self, line: &str) {
        let _ = self.bar.suspend(|| writeln!(io::stderr(), "{line}"));
    }
}
