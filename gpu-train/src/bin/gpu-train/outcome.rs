//! The result of a run, for people or as JSON.

use gpu_nn::Module;
use gpu_tensor::{Activity, ByteSize, Device, DeviceKind, Parameter};
use gpu_train::{Checksum, History, Result, checksum};
use serde_json::{Map, Value, json};

pub struct Outcome {
    history: History,
    /// The weights and buffers.
    model: Vec<Parameter>,
    /// What the model has to show for itself, such as a sample of its text.
    sample: Option<String>,
    /// More fields for the JSON.
    details: Map<String, Value>,
}

impl Outcome {
    pub fn new(history: History, model: &(impl Module + ?Sized)) -> Self {
        let model = model.named_state().into_iter().map(|(_, parameter)| parameter).collect();
        Self { history, model, sample: None, details: Map::new() }
    }

    pub fn sample(self, text: &str) -> Self {
        Self { sample: Some(printable(text)), ..self }
    }

    pub fn detail(mut self, name: &str, value: Value) -> Self {
        self.details.insert(name.into(), value);
        self
    }

    pub fn checksum(&self) -> Result<Checksum> {
        Ok(checksum(self.model.iter().map(Parameter::tensor))?)
    }

    /// A dry run computes nothing, so it has only its steps and its memory to report.
    pub fn render(self, device: &Device, as_json: bool) -> Result<String> {
        let History {
            steps,
            first_loss,
            final_loss,
            losses,
            metrics,
            elapsed,
            waited_for_data,
            best,
            ..
        } = self.history.clone();
        let (memory, seconds) = (device.memory(), elapsed.as_secs_f64());
        let (plural, peak) = (if steps == 1 { "" } else { "s" }, ByteSize(memory.peak_live));
        let resumed = match losses.len() {
            taken if taken < steps => format!(", the last {taken}"),
            _ => String::new(),
        };
        let mut lines =
            vec![format!("{steps} step{plural}{resumed} in {seconds:.1} s, with a peak of {peak}")];
        let mut json = json!({
            "device": device.to_string(),
            "steps": steps,
            "seconds": seconds,
            "peak_live_bytes": memory.peak_live,
            "peak_reserved_bytes": memory.peak_reserved,
        });
        if let Some(host) = &memory.host {
            let Activity { uploaded_bytes: up, downloaded_bytes: down, .. } = device.activity();
            let [peak, crossed] = [host.peak_live, (up + down) as usize].map(ByteSize);
            lines.push(format!("on the host: a peak of {peak}, and {crossed} over the link"));
            json["peak_host_bytes"] = host.peak_live.into();
            (json["uploaded_bytes"], json["downloaded_bytes"]) = (up.into(), down.into());
        }
        let learned = first_loss.zip(final_loss).filter(|_| device.kind() != DeviceKind::DryRun);
        if let Some((first, last)) = learned {
            let checksum = self.checksum()?;
            lines.push(format!("training loss: {first:.3} at first, {last:.3} at last"));
            (json["first_loss"], json["final_loss"]) = (first.into(), last.into());
            (json["checksum"], json["losses"]) = (json!(checksum), losses.into());
            json["seconds_waiting_for_data"] = waited_for_data.as_secs_f64().into();
            let waiting = 100.0 * waited_for_data.as_secs_f64() / seconds;
            lines.extend(
                (waiting >= 1.0).then(|| format!("waiting for data: {waiting:.0}% of the time")),
            );
            for (name, value) in metrics {
                let words = name.replace("held_out", "held-out").replace('_', " ");
                lines.push(format!("{words}: {value:.4}"));
                json[name] = value.into();
            }
            if let Some((step, value)) = best {
                lines.push(format!("the best: {value:.4}, after step {step}"));
                (json["best_step"], json["best"]) = (step.into(), value.into());
            }
            if let Some(sample) = self.sample {
                lines.extend((!sample.is_empty()).then(|| format!("\n{sample}")));
                json["sample"] = sample.into();
            }
            self.details.into_iter().for_each(|(name, value)| json[name] = value);
        }
        Ok(if as_json { json.to_string() } else { lines.join("\n") })
    }
}

/// Replaces the characters that a terminal would obey: controls, and changes of direction.
pub fn printable(text: &str) -> String {
    let is_obeyed = |c: char| match c {
        '\n' | '\t' => false,
        '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => true,
        _ => c.is_control(),
    };
    text.replace(is_obeyed, "\u{fffd}")
}
