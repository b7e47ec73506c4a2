//! What can end a run.

use std::path::{Path, PathBuf};

/// The result of every fallible call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a run could not start, or could not go on.
#[derive(Debug, thiserror::Error)]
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

    /// The loss stopped being a finite number.
    #[error("the loss became {loss} at step {step}: try a lower learning rate")]
    #[non_exhaustive]
    Diverged {
        /// The step, counted from 1.
        step: usize,
        /// What it became.
        loss: f32,
    },

    /// The device or an op failed.
    #[error(transparent)]
    Tensor(#[from] gpu_tensor::Error),
}

impl Error {
    /// An [`Error::Data`].
    pub fn data(path: &Path, reason: impl ToString) -> Self {
        Self::Data { path: path.to_owned(), reason: reason.to_string() }
    }

    /// What a program should exit with: 2 for bad usage or input, 3 for out of memory, else 1.
    pub fn exit_status(&self) -> u8 {
        match self {
            Self::Usage(_) | Self::Data { .. } => 2,
            Self::Tensor(error) if error.is_out_of_memory() => 3,
            Self::Diverged { .. } | Self::Tensor(_) => 1,
        }
    }
}
