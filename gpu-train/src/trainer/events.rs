//! TensorBoard's event files: protocol buffers, each framed by its length and two checksums.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;
use std::time::{Duration, SystemTime};

/// How a field starts: its number, then how its value is written.
mod field {
    const INTEGER: u8 = 0;
    const DOUBLE: u8 = 1;
    const BYTES: u8 = 2;
    const FLOAT: u8 = 5;

    pub const EVENT_TIME: u8 = 1 << 3 | DOUBLE;
    pub const EVENT_STEP: u8 = 2 << 3 | INTEGER;
    pub const EVENT_VERSION: u8 = 3 << 3 | BYTES;
    pub const EVENT_SUMMARY: u8 = 5 << 3 | BYTES;
    pub const EVENT_SESSION: u8 = 7 << 3 | BYTES;
    pub const SESSION_STATUS: u8 = 1 << 3 | INTEGER;
    pub const SUMMARY_VALUE: u8 = 1 << 3 | BYTES;
    pub const VALUE_TAG: u8 = 1 << 3 | BYTES;
    pub const VALUE_NUMBER: u8 = 2 << 3 | FLOAT;
}

const STARTED: u8 = 1;

pub(super) struct Events(BufWriter<File>);

impl Events {
    /// Starts a new file, which tells TensorBoard to forget what earlier ones hold beyond `steps`.
    pub fn create(folder: &Path, steps: usize) -> io::Result<Self> {
        // TensorBoard reads the files in the order of their names.
        let name = format!("events.out.tfevents.{}.{:09}", now().as_secs(), now().subsec_nanos());
        let mut events = Self(BufWriter::new(File::create(folder.join(name))?));
        events.write(0, &bytes(field::EVENT_VERSION, b"brain.Event:2"))?;
        events.write(steps + 1, &bytes(field::EVENT_SESSION, &[field::SESSION_STATUS, STARTED]))?;
        Ok(events)
    }

    pub fn log(&mut self, step: usize, name: &str, value: f32) -> io::Result<()> {
        let tag = bytes(field::VALUE_TAG, name.as_bytes());
        let value = [&tag[..], &[field::VALUE_NUMBER], &value.to_le_bytes()].concat();
        self.write(step, &bytes(field::EVENT_SUMMARY, &bytes(field::SUMMARY_VALUE, &value)))
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }

    fn write(&mut self, step: usize, what: &[u8]) -> io::Result<()> {
        let (time, step) = (now().as_secs_f64().to_le_bytes(), integer(field::EVENT_STEP, step));
        let event = [&[field::EVENT_TIME][..], &time, &step, what].concat();
        for part in [&(event.len() as u64).to_le_bytes()[..], &event] {
            let masked = crc32c::crc32c(part).rotate_right(15).wrapping_add(0xa282_ead8);
            self.0.write_all(part)?;
            self.0.write_all(&masked.to_le_bytes())?;
        }
        Ok(())
    }
}

fn now() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

/// Seven bits to a byte, the lowest first.
fn integer(field: u8, mut value: usize) -> Vec<u8> {
    let mut encoded = vec![field];
    while value >= 0x80 {
        encoded.push(value as u8 | 0x80);
        value >>= 7;
    }
    encoded.push(value as u8);
    encoded
}

fn bytes(field: u8, value: &[u8]) -> Vec<u8> {
    [&integer(field, value.len()), value].concat()
}
