//! What can end a run.

use std::fmt;
use std::path::{Path, PathBuf};

use gpu_nn::safetensors;
use gpu_tensor::OutOfMemory;

use crate::plan::Advice;

/// The result of every fallible call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a run could not start, or could not go on.
#[derive(thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The options do not make sense together.
    #[error("{0}")]
    Usage(String),

    /// A file cannot be read, or cannot be trained on.
    #[error("{}: {reason}", path.display())]
    #[non_exhaustive]
    Data {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        reason: String,
    },

    /// The loss, a weight, a buffer or an optimizer's state stopped being finite.
    /// No checkpoint holds the result.
    #[error("{what} became {value} at step {step}: try a lower learning rate")]
    #[non_exhaustive]
    Diverged {
        /// The loss, or which of the others.
        what: String,
        /// The step, counted from 1.
        step: usize,
        /// What it became.
        value: f32,
    },

    /// A file cannot be written. Whatever was there before is as it was.
    #[error("cannot write {}: {reason}", path.display())]
    #[non_exhaustive]
    Write {
        /// The file, or its folder.
        path: PathBuf,
        /// What went wrong.
        reason: String,
    },

    /// A loader's worker could not start, or panicked.
    #[error("a worker of the loader failed: {0}")]
    Worker(String),

    /// Another rank of a [`ProcessGroup`](crate::ProcessGroup) has stopped, cannot be reached, or disagrees.
    #[error("{0}")]
    Ranks(String),

    /// The system would not let signals be caught.
    #[error("cannot catch signals: {0}")]
    Signals(String),

    /// The run was asked to stop, as by Ctrl-C.
    #[error("interrupted")]
    Interrupted,

    /// The training loop ended early, on an interruption, out of memory or for want of a rank.
    #[error("{cause}\nstopped after {steps} steps, {}", match saved {
        Some(path) => format!("and saved them in {}", path.display()),
        None => "which were not saved".into(),
    })]
    #[non_exhaustive]
    Stopped {
        /// Why it ended.
        cause: Box<Error>,
        /// The steps that were done.
        steps: usize,
        /// The checkpoint that holds them, if one does.
        saved: Option<PathBuf>,
    },

    /// Out of memory, with what would fit: see [`Error::advised`].
    #[error("{cause}\n{advice}")]
    #[non_exhaustive]
    Advised {
        /// What happened.
        cause: Box<Error>,
        /// What to change.
        advice: Advice,
    },

    /// The device or an op failed.
    #[error(transparent)]
    Tensor(#[from] gpu_tensor::Error),
}

// `main` and `unwrap` print errors with `Debug`, and the message is what a person needs there.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// For a file that is read, such as a published model's.
impl From<safetensors::Error> for Error {
    fn from(error: safetensors::Error) -> Self {
        match error {
            safetensors::Error::Tensor(error) => error.into(),
            safetensors::Error::Io { path, error, .. } => Self::data(path, error),
            safetensors::Error::Invalid { path, reason, .. } => Self::data(path, reason),
            other => Self::Usage(other.to_string()),
        }
    }
}

impl Error {
    /// An [`Error::Data`].
    pub fn data(path: impl AsRef<Path>, reason: impl ToString) -> Self {
        Self::Data { path: path.as_ref().into(), reason: reason.to_string() }
    }

    pub(crate) fn write(path: &Path, reason: impl ToString) -> Self {
        Self::Write { path: path.to_owned(), reason: reason.to_string() }
    }

    /// This error, followed by the [advice](crate::Planner::advice) for getting past it.
    pub fn advised(self, advice: Advice) -> Self {
        Self::Advised { cause: self.into(), advice }
    }

    /// The report of who holds the memory, if running out of it is the cause.
    pub fn out_of_memory(&self) -> Option<&OutOfMemory> {
        match self {
            Self::Tensor(gpu_tensor::Error::OutOfMemory(report)) => Some(report),
            Self::Stopped { cause, .. } | Self::Advised { cause, .. } => cause.out_of_memory(),
            _ => None,
        }
    }

    /// Whether running out of memory is the cause.
    pub fn is_out_of_memory(&self) -> bool {
        self.out_of_memory().is_some()
    }

    /// What a program should exit with: 2 for bad usage or input, 3 for out of memory, else 1.
    pub fn exit_status(&self) -> u8 {
        match self {
            Self::Usage(_) | Self::Data { .. } => 2,
            _ if self.is_out_of_memory() => 3,
            _ => 1,
        }
    }
}
