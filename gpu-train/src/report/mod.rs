//! The memory report: one HTML page that needs no network.

mod growth;
mod ledger;
mod series;
#[cfg(test)]
mod tests;

use std::path::Path;

use gpu_tensor::{Device, DeviceKind};
use serde_json::json;

use crate::error::Result;
use crate::formats::files;
use ledger::{Ledger, PURPOSES};

/// Watches a device's memory, and writes a page that shows who held it and when.
///
/// It takes the device's [event log](Device::log_events) for as long as it lives, so a device can
/// have one report at a time. It changes no result, and its size does not grow with the steps.
///
/// ```
/// use gpu_tensor::{Device, Tensor};
/// use gpu_train::MemoryReport;
///
/// let device = Device::cpu().open()?;
/// let mut report = MemoryReport::start(&device, "My model");
/// for _ in 0..10 {
///     let loss = Tensor::from_slice(&[1f32, 2.0], &[2], &device)?.sum(..)?;
///     report.end_step(Some(loss.item()?));
/// }
/// # let folder = tempfile::tempdir().unwrap();
/// # let folder = folder.path();
/// report.write(&folder.join("memory.html"))?;
/// # Ok::<(), gpu_train::Error>(())
/// ```
#[derive(Debug)]
pub struct MemoryReport {
    device: Device,
    title: String,
    ledger: Ledger,
    /// That of its host budget, if it has one.
    host: Option<Ledger>,
}

impl MemoryReport {
    /// Starts to watch. What the device already holds is counted too.
    pub fn start(device: &Device, title: impl Into<String>) -> Self {
        Self::start_after(0, device, title.into())
    }

    /// For a run that resumes after `steps`.
    pub(crate) fn start_after(steps: usize, device: &Device, title: String) -> Self {
        device.log_events(true);
        let host = device.memory().host.map(|_| Ledger::new(device.take_host_events(), steps + 1));
        Self {
            device: device.clone(),
            title,
            ledger: Ledger::new(device.take_events(), steps + 1),
            host,
        }
    }

    /// Marks the end of a step. Call it at the same point of each, since what is live here is
    /// compared from step to step. Events wait in host memory until then, at about 80 bytes each.
    pub fn end_step(&mut self, loss: Option<f32>) {
        self.catch_up();
        // A dry run reads zeros, which are no losses.
        let loss = loss.filter(|_| self.device.kind() != DeviceKind::DryRun);
        self.ledger.end_step(loss, self.device.activity().recipes);
        self.host.iter_mut().for_each(|host| host.end_step(None, 0));
    }

    /// Writes the page for all that has happened so far, also in a step that failed.
    pub fn write(&mut self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        files::write(path, self.page().as_bytes())
    }

    fn catch_up(&mut self) {
        self.ledger.take(self.device.take_events());
        self.host.iter_mut().for_each(|host| host.take(self.device.take_host_events()));
    }

    fn data(&mut self) -> serde_json::Value {
        self.catch_up();
        self.ledger.keep_peak_step();
        json!({
            "title": self.title,
            "device": format!("{} ({})", self.device, self.device.description()),
            "purposes": PURPOSES.map(|purpose| purpose.to_string()),
            "ledger": self.ledger,
            "host": self.host,
        })
    }

    fn page(&mut self) -> String {
        // With no `<`, a name cannot end the script that it is in. The script writes only text.
        let data = self.data().to_string().replace('<', "\\u003c");
        format!(
            include_str!("page.html"),
            style = include_str!("page.css"),
            charts = include_str!("charts.js"),
            script = include_str!("page.js"),
            data = data,
        )
    }
}

impl Drop for MemoryReport {
    fn drop(&mut self) {
        self.device.log_events(false);
    }
}
