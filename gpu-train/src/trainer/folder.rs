//! A run's folder: its checkpoint, and its metrics as a line of JSON for each step or validation.

use std::fs::{self, File, TryLockError};
use std::io::{self, BufRead, BufReader, BufWriter, Write};
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::best;
use super::events::Events;
use crate::checkpoint::{Checkpoint, State};
use crate::error::{Error, Result};

const METRICS: &str = "metrics.jsonl";

/// What to do if a run's folder holds an earlier run. If it holds none, each starts a new one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Earlier {
    /// Leave it as it is, and fail.
    Refuse,
    /// Carry on from its checkpoint.
    Resume,
    /// Start again. Its checkpoint stays until the new run saves one, after its first step.
    Overwrite,
}

pub(super) struct Folder {
    pub path: PathBuf,
    /// Its lock keeps a second run out, and ends with the process.
    metrics: BufWriter<File>,
    events: Option<Events>,
}

impl Folder {
    /// Takes the folder for this run, and gives the checkpoint to resume from, if any.
    pub fn open(path: &Path, earlier: Earlier) -> Result<(Self, Option<Checkpoint>)> {
        let failed = |error| Error::write(path, error);
        fs::create_dir_all(path).map_err(failed)?;
        if earlier == Earlier::Refuse && holds_work(path) {
            let reason = "it holds an earlier run: resume or overwrite it, or choose another";
            return Err(Error::data(path, reason));
        }
        let metrics = File::options().read(true).append(true).create(true).open(path.join(METRICS));
        let metrics = metrics.map_err(failed)?;
        // Any other failure means a file system that has no locks.
        if let Err(TryLockError::WouldBlock) = metrics.try_lock() {
            return Err(Error::data(path, "another run is using it"));
        }
        let folder = Self { path: path.into(), metrics: BufWriter::new(metrics), events: None };
        Ok((folder, Self::resumable(path, earlier)?))
    }

    /// The checkpoint to resume from, for a rank that only reads.
    pub fn resumable(path: &Path, earlier: Earlier) -> Result<Option<Checkpoint>> {
        let (file, failed) = (path.join(Checkpoint::FILE_NAME), |error| Error::write(path, error));
        let resumes = earlier == Earlier::Resume && file.try_exists().map_err(failed)?;
        resumes.then(|| Checkpoint::open(file)).transpose()
    }

    pub fn checkpoint(&self) -> PathBuf {
        self.path.join(Checkpoint::FILE_NAME)
    }

    /// Removes what a killed run left beyond `steps`: lines of metrics, and half a checkpoint.
    pub fn rewind(&mut self, steps: usize) -> Result<()> {
        let rewound = || {
            let (file, mut kept) = (self.metrics.get_ref(), 0);
            let (mut lines, mut line) = (BufReader::new(file), Vec::new());
            while lines.read_until(b'\n', &mut line)? > 0 && is_up_to(&line, steps) {
                kept += line.len() as u64;
                line.clear();
            }
            for entry in fs::read_dir(&self.path)?.flatten() {
                if entry.file_name().to_str().is_some_and(is_partial) {
                    fs::remove_file(entry.path())?;
                }
            }
            file.set_len(kept)
        };
        rewound().map_err(|error| Error::write(&self.path, error))
    }

    /// From here on, logs for TensorBoard too.
    pub fn start_events(&mut self, steps: usize) -> Result<()> {
        let events = Events::create(&self.path, steps);
        events.map(|it| self.events = Some(it)).map_err(|error| Error::write(&self.path, error))
    }

    /// For when the first step of a new run is done, so that no other run's best is taken for its own.
    pub fn forget_best(&self) -> Result<()> {
        let file = self.path.join(best::FILE_NAME);
        let removed = if file.exists() { fs::remove_file(&file) } else { Ok(()) };
        removed.map_err(|error| Error::write(&file, error))
    }

    /// Adds a line. A value that is not finite is `null`.
    pub fn log<'a>(
        &mut self,
        step: usize,
        values: impl IntoIterator<Item = (&'a str, Value)>,
    ) -> Result<()> {
        let mut fields = String::new();
        for (name, value) in values {
            fields += &format!(",{}:{value}", Value::from(name));
            if let Some((events, number)) = self.events.as_mut().zip(value.as_f64()) {
                events
                    .log(step, name, number as f32)
                    .map_err(|why| Error::write(&self.path, why))?;
            }
        }
        writeln!(self.metrics, "{{\"step\":{step}{fields}}}")
            .map_err(|error| self.unwritable(error))
    }

    pub fn flush(&mut self) -> Result<()> {
        self.metrics.flush().map_err(|error| self.unwritable(error))?;
        self.events
            .iter_mut()
            .try_for_each(Events::flush)
            .map_err(|why| Error::write(&self.path, why))
    }

    /// The metrics go first, so that they are never behind the checkpoint.
    pub fn save(&mut self, state: &State) -> Result<()> {
        let flushed = self.flush();
        state.save(self.checkpoint()).and(flushed)
    }

    fn unwritable(&self, error: io::Error) -> Error {
        Error::write(&self.path.join(METRICS), error)
    }
}

/// A run that never finished a step, as when its budget was too small, leaves nothing to lose.
fn holds_work(folder: &Path) -> bool {
    let checkpoint = folder.join(Checkpoint::FILE_NAME);
    match fs::metadata(folder.join(METRICS)).map(|metrics| metrics.len()) {
        Ok(1..) => true,
        Ok(0) if Checkpoint::open(&checkpoint).is_ok_and(|saved| saved.steps() == 0) => false,
        _ => checkpoint.exists(),
    }
}

fn is_up_to(line: &[u8], steps: usize) -> bool {
    let step = serde_json::from_slice::<Value>(line).ok().and_then(|line| line["step"].as_u64());
    line.ends_with(b"\n") && step.is_some_and(|step| step <= steps as u64)
}

/// Whether this is the name of a safetensors file that was being written.
fn is_partial(name: &str) -> bool {
    let random = name.strip_prefix('.').and_then(|name| name.strip_suffix(".partial"));
    random.is_some_and(|random| random.len() == 6 && random.chars().all(char::is_alphanumeric))
}
