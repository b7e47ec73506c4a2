//! A card and its primary context.

use std::fmt;
use std::ptr::null_mut;
use std::sync::Arc;

use crate::architecture::{Architecture, Packages, Version};
use crate::driver::Driver;
use crate::error::ensure;
use crate::graph::between_captures;
use crate::library::{Shared, call, text_in};
use crate::sys::driver::{self as cu, Api};
use crate::{Error, Result, device_count};

/// Names an older architecture, such as `sm_60`, whose paths and limits every card is to take.
const ACT_AS_VARIABLE: &str = "CUDA_SYS_ACT_AS";

/// The primary context of one card, which NVIDIA's libraries share.
///
/// The context lasts as long as the process: releasing it would reset the card under any other
/// code that uses it.
#[derive(Clone)]
pub struct Context(Arc<Card>);

struct Card {
    driver: &'static Driver,
    identity: Identity,
    raw: Shared<cu::CUcontext>,
    ordinal: usize,
    name: String,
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

/// What the driver tells of a card that has no context yet.
struct Identity {
    device: cu::CUdevice,
    compute_capability: (u32, u32),
    acts_as: Option<u32>,
}

impl Identity {
    fn of(ordinal: usize, act_as: Option<String>) -> Result<Self> {
        let driver = Driver::get()?;
        let count = device_count()?;
        if ordinal >= count {
            let visible = std::env::var("CUDA_VISIBLE_DEVICES").ok();
            let driver = driver.path.clone();
            return Err(Error::MissingDevice { ordinal, count, driver, visible });
        }
        let (api, mut device) = (&driver.api, 0);
        // SAFETY: the driver is initialised, and the result goes to a local.
        unsafe { call!(api, cuDeviceGet(&mut device, ordinal as i32)) }?;
        let major = attribute(api, device, cu::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor = attribute(api, device, cu::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        let acts_as = act_as.map(|name| older_arch(&name, 10 * major + minor)).transpose()?;
        Ok(Self { device, compute_capability: (major, minor), acts_as })
    }

    fn arch(&self) -> u32 {
        let (major, minor) = self.compute_capability;
        10 * major + minor
    }

    fn architecture(&self) -> &'static Architecture {
        Architecture::of(self.acts_as.unwrap_or(self.arch()))
    }
}

fn wish_to_act_as() -> Option<String> {
    let wish = std::env::var_os(ACT_AS_VARIABLE).filter(|value| !value.is_empty());
    wish.map(|value| value.to_string_lossy().into_owned())
}

impl Context {
    /// Opens the card `cuda:ordinal`, and touches no other.
    pub fn new(ordinal: usize) -> Result<Self> {
        Self::open(ordinal, wish_to_act_as())
    }

    /// The [`architecture`](Self::architecture) of `cuda:ordinal`, with no context and so none of its memory.
    pub fn architecture_of(ordinal: usize) -> Result<&'static Architecture> {
        Ok(Identity::of(ordinal, wish_to_act_as())?.architecture())
    }

    pub(crate) fn open(ordinal: usize, act_as: Option<String>) -> Result<Self> {
        let (identity, driver) = (Identity::of(ordinal, act_as)?, Driver::get()?);
        let (api, device) = (&driver.api, identity.device);
        let (mut raw, mut name) = (null_mut(), [0u8; 256]);
        // SAFETY: the driver is initialised, and each result goes to a local of the stated size.
        unsafe {
            call!(api, cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32, device))?;
            call!(api, cuDevicePrimaryCtxRetain(&mut raw, device))?;
        }
        Ok(Self(Arc::new(Card {
            driver,
            identity,
            raw: Shared(raw),
            ordinal,
            name: text_in(&name),
            multiprocessors: attribute(api, device, cu::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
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
        self.0.identity.compute_capability
    }

    /// What the card can do, or the older one that `CUDA_SYS_ACT_AS` names, as in `sm_60`.
    pub fn architecture(&self) -> &'static Architecture {
        self.0.identity.architecture()
    }

    /// The compute capability, as 90 for `sm_90`.
    #[doc(hidden)]
    pub fn arch(&self) -> u32 {
        self.0.identity.arch()
    }

    /// The architecture that `CUDA_SYS_ACT_AS` names, in the same form.
    #[doc(hidden)]
    pub fn acts_as(&self) -> Option<u32> {
        self.0.identity.acts_as
    }

    /// The libraries to install for this card and driver.
    #[doc(hidden)]
    pub fn packages(&self) -> Packages {
        Packages::new(self.architecture(), self.driver_version())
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
        self.0.identity.device
    }

    pub(crate) fn attribute(&self, which: cu::CUdevice_attribute) -> Result<u32> {
        attribute(self.api(), self.0.identity.device, which)
    }

    /// Refuses a library from a release of CUDA that this driver or card cannot run.
    ///
    /// A card that acts as an older one is judged as itself, since it cannot work without cuBLASLt.
    pub(crate) fn require_cuda(&self, release: Version) -> Result<()> {
        self.0.driver.require_major(release.0)?;
        Architecture::of(self.arch()).require_cuda(release)
    }

    /// Refuses a cuDNN that does not support this card, or the one that it acts as.
    pub(crate) fn require_cudnn(&self, release: Version) -> Result<()> {
        Architecture::of(self.arch()).require_cudnn(release)?;
        self.architecture().require_cudnn(release)
    }

    /// Refuses to mix objects that belong to different cards.
    #[inline]
    pub(crate) fn require_same(&self, what: &str, other: &Self) -> Result<()> {
        let (here, there) = (self.ordinal(), other.ordinal());
        ensure!(here == there, "{what} belongs to cuda:{there}, not cuda:{here}");
        Ok(())
    }
}

/// Reads the value of [`ACT_AS_VARIABLE`], for a card whose own architecture is `own`.
fn older_arch(name: &str, own: u32) -> Result<u32> {
    let arch = name.strip_prefix("sm_").and_then(|number| number.parse().ok());
    arch.filter(|arch| (50..=own).contains(arch)).ok_or_else(|| {
        Error::Invalid(format!(
            "{ACT_AS_VARIABLE} is {name:?}, and must be from sm_50 to this card's own sm_{own}"
        ))
    })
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
