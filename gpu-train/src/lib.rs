//! A training loop around your own step, with loaders, checkpoints and answers about memory.
//!
//! ```
//! use gpu_nn::{Adam, Linear, Module, mse_loss};
//! use gpu_tensor::{DType, Device, Tensor};
//! use gpu_train::{Earlier, Loader, Sampler, State, Trainer, schedule};
//!
//! # let folder = tempfile::tempdir()?;
//! let device = Device::cpu().budget("16MiB".parse()?).open()?;
//! let model = Linear::new(3, 1, &device)?;
//! let mut adam = Adam::new(model.parameters(), 0.1)?;
//!
//! let x = Tensor::randn(&[1000, 3], DType::F32, &device)?.detach()?;
//! let y = x.sum(1)?.unsqueeze(1)?;
//! let mut loader = Loader::on_device([x, y], Sampler::batches_of(32).shuffle(0))?;
//!
//! let state = State::new().module("model", &model).optimizer("adam", &adam);
//! let history = Trainer::new(&device, state, 200)
//!     .schedule(schedule::cosine(10, 200))
//!     .folder(folder.path(), Earlier::Resume)
//!     .run(&mut loader, |step| step.update(&mut adam, |[x, y]| mse_loss(&model.forward(&x)?, &y)))?;
//! assert!(history.final_loss.unwrap() < 1e-4);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Each part works alone: a [`Loader`] or a [`State`] in a loop of your own, and a [`Planner`] on
//! any closure over a device.

#![forbid(unsafe_code)]

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;

mod checkpoint;
mod checksum;
mod data;
mod error;
pub mod formats;
mod interrupt;
mod parallel;
mod plan;
mod report;
pub mod schedule;
mod trainer;

pub use checkpoint::{Checkpoint, State};
pub use checksum::{Checksum, checksum};
pub use data::{Dataset, Loader, Position, Sampler};
pub use error::{Error, Result};
pub use interrupt::Interrupt;
pub use parallel::{ProcessGroup, Rank};
pub use plan::{Advice, Fit, Peak, Planner};
pub use report::MemoryReport;
pub use trainer::{Earlier, Goal, History, Metrics, Step, Trainer};
