//! Handles on the engine's values.

use std::sync::{Arc, OnceLock};

use super::parameter::WeakParameter;
use crate::base::{DType, Result};
use crate::device::Device;
use crate::engine::ValueId;

/// One handle on a value, shared by every tensor that views it.
pub(crate) struct Storage {
    pub device: Device,
    pub value: ValueId,
    pub dtype: DType,
    /// The parameter whose value this is, or once was.
    pub owner: OnceLock<WeakParameter>,
    /// For a detached tensor, the handle that it came from. This one is then a lock, which keeps
    /// the value's bytes, so that it never depends on the history that it has left.
    original: Option<Arc<Storage>>,
}

impl Storage {
    /// Takes over a handle that the engine has counted.
    pub fn adopt(device: &Device, value: ValueId, dtype: DType) -> Arc<Self> {
        Arc::new(Self {
            device: device.clone(),
            value,
            dtype,
            owner: OnceLock::new(),
            original: None,
        })
    }

    /// A handle that keeps the value's bytes.
    pub fn detached(self: &Arc<Self>) -> Result<Arc<Self>> {
        let mut engine = self.device.engine();
        if !engine.detach(self.value)? || self.original.is_some() {
            engine.unlock([self.value]);
            return Ok(Arc::clone(self));
        }
        let (device, original) = (self.device.clone(), Some(Arc::clone(self)));
        Ok(Arc::new(Self {
            device,
            value: self.value,
            dtype: self.dtype,
            owner: OnceLock::new(),
            original,
        }))
    }

    /// A handle on the same value that does not keep them.
    pub fn unlocked(self: &Arc<Self>) -> Arc<Self> {
        Arc::clone(self.original.as_ref().unwrap_or(self))
    }
}

impl Drop for Storage {
    fn drop(&mut self) {
        let (value, is_lock) = (self.value, self.original.is_some());
        self.device.release(move |engine| match is_lock {
            true => engine.unlock([value]),
            false => engine.release_handle(value),
        });
    }
}
