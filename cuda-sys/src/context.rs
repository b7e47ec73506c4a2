//! A card and its primary context.

use std::fmt;
use std::ptr::null_mut;
use std::sync::Arc;

use crate::driver::Driver;
use crate::error::ensure;
use crate::graph::between_captures;
use crate::library::{Shared, call, text_in};
use crate::sys::driver::{self as cu, Api};
use crate::{Error, Result, device_count};

/// The primary context of one card, which NVIDIA's libraries share.
///
/// The context lasts as long as the process: releasing it would reset the card under any other
/// code that uses it.
#[derive(Clone)]
pub struct Context(Arc<Card>);

struct Card {
    driver: &'static Driver,
    device: cu::CUdevice,
    raw: Shared<cu::CUcontext>,
    ordinal: usize,
    name: String,
    compute_capability: (u32, u32),
    multiprocessors: u32,
}

/// A card's memory in bytes, as the driver reports it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryInfo {
    /// What no process holds at this moment. It is no promise that an allocation will succeed.
    pub free: usize,
    /// The card's capacity.
    pub total: usize,
}

impl Context {
    /// Opens the card `cuda:ordinal`, and touches no other.
    pub fn new(ordinal: usize) -> Result<Self> {
        let driver = Driver::get()?;
        let count = device_count()?;
        if ordinal >= count {
            let visible = std::env::var("CUDA_VISIBLE_DEVICES").ok();
            let driver = driver.path.clone();
            return Err(Error::MissingDevice { ordinal, count, driver, visible });
        }
        let api = &driver.api;
        let (mut device, mut raw, mut name) = (0, null_mut(), [0u8; 256]);
        // SAFETY: the driver is initialised, and each result goes to a local of the stated size.
        unsafe {
            call!(api, cuDeviceGet(&mut device, ordinal as i32))?;
            call!(api, cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32, device))?;
            call!(api, cuDevicePrimaryCtxRetain(&mut raw, device))?;
        }
        let get = |which| attribute(api, device, which);
        Ok(Self(Arc::new(Card {
            driver,
            device,
            raw: Shared(raw),
            ordinal,
            name: text_in(&name),
            compute_capability: (
                get(cu::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
                get(cu::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
            ),
            multiprocessors: get(cu::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
        })))
    }

    /// The `N` of `cuda:N`.
    pub fn ordinal(&self) -> usize {
        self.0.ordinal
    }

    /// The card's product name.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The major and minor version of the architecture: `(9, 0)` for an H100.
    pub fn compute_capability(&self) -> (u32, u32) {
        self.0.compute_capability
    }

    /// The number of streaming multiprocessors.
    pub fn multiprocessors(&self) -> u32 {
        self.0.multiprocessors
    }

    /// The newest CUDA version that the driver supports.
    pub fn driver_version(&self) -> (u32, u32) {
        self.0.driver.version
    }

    /// The card's free and total memory.
    pub fn memory_info(&self) -> Result<MemoryInfo> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: the results go to locals.
        unsafe { call!(self.enter()?, cuMemGetInfo_v2(&mut free, &mut total)) }?;
        Ok(MemoryInfo { free, total })
    }

    /// Waits for the work on all of the card's streams.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the call has no preconditions.
        between_captures(|| unsafe { call!(self.enter()?, cuCtxSynchronize()) })
    }

    /// Makes this the calling thread's context. Only foreign code needs it.
    pub fn make_current(&self) -> Result<()> {
        self.enter().map(drop)
    }

    /// Makes this the calling thread's context, and gives the functions to call in it.
    ///
    /// Nothing is remembered between calls, since any library may switch the thread's context.
    #[inline]
    pub(crate) fn enter(&self) -> Result<&'static Api> {
        let api = self.api();
        // SAFETY: the context is never released.
        unsafe { call!(api, cuCtxSetCurrent(self.0.raw.0)) }?;
        Ok(api)
    }

    /// Runs a destructor in this context. It runs even in a lost one, to free what it still can.
    pub(crate) fn clean_up<T>(&self, destroy: impl FnOnce(&Api) -> T) {
        let _ = self.enter();
        destroy(self.api());
    }

    pub(crate) fn api(&self) -> &'static Api {
        &self.0.driver.api
    }

    pub(crate) fn device(&self) -> cu::CUdevice {
        self.0.device
    }

    pub(crate) fn attribute(&self, which: cu::CUdevice_attribute) -> Result<u32> {
        attribute(self.api(), self.0.device, which)
    }

    /// Refuses libraries of a CUDA major version that this driver or card cannot run.
    pub(crate) fn require_major(&self, major: u32) -> Result<()> {
        self.0.driver.require_major(major)?;
        if major >= 13 && self.compute_capability() < (7, 5) {
            return Err(Error::Unsupported(format!("the {} needs CUDA 12", self.name())));
        }
        Ok(())
    }

    /// Refuses to mix objects that belong to different cards.
    #[inline]
    pub(crate) fn require_same(&self, what: &str, other: &Self) -> Result<()> {
        let (here, there) = (self.ordinal(), other.ordinal());
        ensure!(here == there, "{what} belongs to cuda:{there}, not cuda:{here}");
        Ok(())
    }
}

fn attribute(api: &Api, device: cu::CUdevice, which: cu::CUdevice_attribute) -> Result<u32> {
    let mut value = 0;
    // SAFETY: the result goes to a local.
    unsafe { call!(api, cuDeviceGetAttribute(&mut value, which, device)) }?;
    Ok(value as u32)
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "cuda:{} ({})", self.ordinal(), self.name())
    }
}
