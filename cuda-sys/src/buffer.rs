//! A plain allocation from the driver.

use crate::library::call;
use crate::{Context, DevicePtr, Result};

/// Uninitialised device memory from `cuMemAlloc`, aligned to 256 bytes.
#[derive(Debug)]
pub struct DeviceBuffer {
    context: Context,
    address: DevicePtr,
}

impl DeviceBuffer {
    /// Allocates on the context's card. Even an empty buffer has an address of its own.
    pub fn new(context: &Context, bytes: usize) -> Result<Self> {
        let mut address = 0;
        // SAFETY: the result goes to a local.
        unsafe { call!(context.enter()?, cuMemAlloc_v2(&mut address, bytes.max(1))) }?;
        Ok(Self { context: context.clone(), address })
    }

    /// The address of the first byte.
    pub fn address(&self) -> DevicePtr {
        self.address
    }
}

impl Drop for DeviceBuffer {
    fn drop(&mut self) {
        // SAFETY: this is the only owner, and the driver waits for work that is under way.
        self.context.clean_up(|api| unsafe { (api.cuMemFree_v2)(self.address) });
    }
}
