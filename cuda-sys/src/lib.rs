//! The CUDA driver, NVRTC, cuBLASLt, cuDNN and NCCL, loaded at run time.
//!
//! Building needs no toolkit, and one binary runs with or without a GPU: a missing library, symbol
//! or card is an [`Error`] that says what was sought and where.
//!
//! [`sys`] holds the generated declarations. Everything else is a thin owner that checks each
//! status and makes its own context current, so it can be used and dropped on any thread.
//!
//! ```no_run
//! use cuda_sys::{Context, DeviceBuffer, Stream};
//!
//! let context = Context::new(0)?;
//! let stream = Stream::new(&context)?;
//! let buffer = DeviceBuffer::new(&context, 4)?;
//! let mut bytes = [0; 4];
//! // SAFETY: the buffer holds four bytes, and outlives the download, which waits.
//! unsafe {
//!     stream.fill(buffer.address(), 7, 4)?;
//!     stream.download(&mut bytes, buffer.address())?;
//! }
//! assert_eq!(bytes, [7; 4]);
//! # Ok::<(), cuda_sys::Error>(())
//! ```

mod architecture;
mod buffer;
mod context;
pub mod cublaslt;
pub mod cudnn;
mod driver;
mod element;
mod error;
mod event;
mod graph;
mod library;
mod module;
pub mod nccl;
pub mod nvrtc;
mod page_locked;
mod search;
#[cfg(feature = "stand-in")]
#[doc(hidden)]
pub mod stand_in;
mod stream;
pub mod sys;
#[cfg(feature = "stand-in")]
#[doc(hidden)]
pub mod testing;
pub mod vmm;

pub use architecture::Architecture;
#[doc(hidden)]
pub use architecture::Packages;
pub use buffer::DeviceBuffer;
pub use context::{Context, MemoryInfo};
pub use driver::{device_count, driver_path, driver_version};
pub use element::Element;
pub use error::{Error, Result};
pub use event::Event;
pub use graph::Graph;
pub use module::{Function, Module};
pub use page_locked::PageLocked;
pub use stream::{LaunchConfig, Stream};

/// An address in device memory.
pub type DevicePtr = u64;
