//! The reference workloads, written with the public API, and the harness that times and weighs them.
//!
//! ```
//! use gpu_benches::Case;
//!
//! let device = gpu_tensor::Device::dry_run().open()?;
//! let report = Case::parse("lstm length=20")?.measure(&device, 1)?;
//! assert_eq!(report.leaked_bytes, 0);
//! # Ok::<(), gpu_train::Error>(())
//! ```

mod case;
mod measure;
mod workloads;

pub use case::Case;
pub use measure::{Report, UNTIMED_STEPS};
pub use workloads::Workload;

/// The manual's samples are tested here, since this crate depends on all the others.
#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
#[doc = include_str!("../../docs/language-models.md")]
#[doc = include_str!("../../docs/memory.md")]
#[doc = include_str!("../../docs/parallel.md")]
#[doc = include_str!("../../docs/pytorch.md")]
struct Manual;
