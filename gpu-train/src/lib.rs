//! A training loop around your own step, and readers for the data that goes into it.
//!
//! ```
//! use gpu_nn::Sgd;
//! use gpu_tensor::{Device, Parameter, Tensor};
//!
//! let device = Device::cpu().open()?;
//! let weight = Parameter::new(Tensor::from_slice(&[3f32], &[], &device)?)?;
//! let mut sgd = Sgd::new([weight.clone()], 0.25)?;
//! let history = gpu_train::train(&device, 3, |_| {
//!     let loss = weight.tensor().square()?;
//!     sgd.step(loss.backward()?)?;
//!     Ok(loss)
//! })?;
//! assert_eq!(history.losses, [9.0, 2.25, 0.5625]);
//! # Ok::<(), gpu_train::Error>(())
//! ```

#![forbid(unsafe_code)]

mod checksum;
mod error;
pub mod formats;
mod progress;
mod report;
mod training;

pub use checksum::{Checksum, checksum};
pub use error::{Error, Result};
pub use report::MemoryReport;
pub use training::{History, train, warm_up_and_decay};
