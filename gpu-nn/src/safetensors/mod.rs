//! Saving and loading weights as safetensors files, under PyTorch's names.
//!
//! ```
//! use gpu_nn::{Linear, safetensors};
//!
//! # let folder = tempfile::tempdir()?;
//! # let path = folder.path().join("linear.safetensors");
//! let device = gpu_tensor::Device::cpu().open()?;
//! safetensors::save(&Linear::new(3, 2, &device)?, &path)?;
//!
//! let report = safetensors::load(&Linear::new(3, 2, &device)?, &path)?;
//! assert_eq!(report.loaded, ["weight", "bias"]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! A load happens whole or not at all, and writes in place, so it needs no room on the device.
//! A save never leaves half a file. [`Reader`] and [`Writer`] are the general forms.

mod elements;
mod foreign;
mod load;
mod reader;
mod report;
mod writer;

use std::path::{Path, PathBuf};
use std::{fmt, io};

use gpu_tensor::Parameter;

use crate::Module;
pub use load::Load;
pub use reader::Reader;
pub use report::{Misshapen, Report};
pub use writer::Writer;
pub(crate) use writer::replace;

/// The longest header that is read or written, which is the limit of other implementations too.
const MAX_HEADER_BYTES: u64 = 100_000_000;

/// Writes the weights and buffers of `module` to `path`. A tied one goes under its first name.
pub fn save(module: &(impl Module + ?Sized), path: impl AsRef<Path>) -> Result<()> {
    Writer::new().metadata("format", "pt").module("", module).save(path)
}

/// Sets the weights and buffers of `module` from the file at `path`, which must hold each of them
/// and nothing else. Elements are converted to the types that the module has.
pub fn load(module: &(impl Module + ?Sized), path: impl AsRef<Path>) -> Result<Report> {
    Reader::open(path)?.load().module("", module).run()
}

/// The result of saving or loading.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a file was not saved or loaded. Neither the model nor an earlier file has changed.
#[derive(thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The system could not read or write the file.
    #[error("{}: {error}", path.display())]
    #[non_exhaustive]
    Io {
        /// The file.
        path: PathBuf,
        /// What the system said.
        error: io::Error,
    },

    /// The file is damaged, or one of its entries cannot be read or written.
    #[error("{}: {reason}", path.display())]
    #[non_exhaustive]
    Invalid {
        /// The file.
        path: PathBuf,
        /// What is wrong.
        reason: String,
    },

    /// The file's names or shapes are not the model's.
    #[error("{} does not match the model: {report}", path.display())]
    #[non_exhaustive]
    Mismatch {
        /// The file.
        path: PathBuf,
        /// Every entry that differs.
        report: Box<Report>,
    },

    /// The device failed.
    #[error(transparent)]
    Tensor(#[from] gpu_tensor::Error),
}

impl Error {
    pub(crate) fn io(path: &Path) -> impl Fn(io::Error) -> Self {
        move |error| Self::Io { path: path.into(), error }
    }

    pub(crate) fn invalid(path: &Path, reason: String) -> Self {
        Self::Invalid { path: path.into(), reason }
    }
}

// `main` and `unwrap` print errors with `Debug`, and the message is what a person needs there.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// `state` with each name after `prefix` and a dot.
fn prefixed(
    prefix: &str,
    state: impl IntoIterator<Item = (String, Parameter)>,
) -> impl Iterator<Item = (String, Parameter)> {
    state.into_iter().map(move |(name, parameter)| {
        let dot = if prefix.is_empty() || name.is_empty() { "" } else { "." };
        (format!("{prefix}{dot}{name}"), parameter)
    })
}
