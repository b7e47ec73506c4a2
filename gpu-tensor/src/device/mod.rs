//! Devices: each owns an arena, a stream of work and a random generator.

mod builder;
mod generator;
mod lock;
mod reports;

use std::fmt;
use std::panic::Location;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use gpu_alloc::{Arena, ByteSize, Event};
use parking_lot::Mutex;

use crate::base::{DeviceKind, Error, NarrowConv, Precision, Result, scope};
use crate::engine::Engine;
pub use builder::{DeviceBuilder, ParseDeviceError};
pub use generator::{Generator, GeneratorState};
pub use reports::{Activity, HostMemory, Memory};

/// An open device. Clones share it, and it closes when they and its tensors are all gone.
#[derive(Clone)]
pub struct Device(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    kind: DeviceKind,
    /// Its kind, but for a dry run of the CPU.
    pub allocates_as: DeviceKind,
    description: String,
    no_gpu: Option<Error>,
    precision: Precision,
    pub narrow_conv: NarrowConv,
    pub on_chip: Option<bool>,
    workspace_bytes: usize,
    pub max_graph_ops: usize,
    /// Ops that are waiting for a backward pass.
    pub graph_ops: AtomicUsize,
    generator: Generator,
    engine: Mutex<Engine>,
    arena: Arena,
    /// There is one if it has a host budget.
    host_arena: Option<Arena>,
}

impl Device {
    /// The NVIDIA GPU with this ordinal. No other card is touched.
    pub fn cuda(ordinal: usize) -> DeviceBuilder {
        DeviceBuilder::new(Some(DeviceKind::Cuda(ordinal)))
    }

    /// The host's processors.
    pub fn cpu() -> DeviceBuilder {
        DeviceBuilder::new(Some(DeviceKind::Cpu))
    }

    /// A device that gives a GPU's peak memory without one.
    ///
    /// The peak is exact for one thread and a given budget, provided that shapes and control flow
    /// ignore the values that were read back: see [`Device::reads`].
    pub fn dry_run() -> DeviceBuilder {
        DeviceBuilder::new(Some(DeviceKind::DryRun))
    }

    /// The first GPU if it can be used, else the CPU: see [`Device::why_no_gpu`].
    pub fn auto() -> DeviceBuilder {
        DeviceBuilder::new(None)
    }

    /// Which device this is.
    pub fn kind(&self) -> DeviceKind {
        self.0.kind
    }

    /// The name of the card, or the number of threads.
    pub fn description(&self) -> &str {
        &self.0.description
    }

    /// Why [`Device::auto`] chose the CPU.
    pub fn why_no_gpu(&self) -> Option<&Error> {
        self.0.no_gpu.as_ref()
    }

    /// The precision that it was opened with.
    pub fn precision(&self) -> Precision {
        self.0.precision
    }

    /// The [limit on recomputing](DeviceBuilder::max_recompute) that it was opened with.
    pub fn max_recompute(&self) -> f64 {
        self.engine().settings().max_recompute
    }

    /// The generator behind random ops that are given no other.
    pub fn generator(&self) -> &Generator {
        &self.0.generator
    }

    /// Waits for all work so far, and reports any bad data that it met.
    pub fn synchronize(&self) -> Result<()> {
        self.engine().wait()
    }

    /// Starts the peaks of [`Device::memory`] again from the present.
    pub fn reset_peak(&self) {
        self.arenas().for_each(Arena::reset_peak);
    }

    /// Changes the budget, and evicts if that is what it takes. If the rest do not fit,
    /// the budget stays as it was.
    pub fn set_budget(&self, budget: Option<ByteSize>) -> Result<()> {
        self.engine().set_budget(budget)
    }

    /// Gives the memory that no tensor is using back to the driver or the system.
    pub fn trim(&self) -> Result<()> {
        let _engine = self.engine();
        Ok(self.arenas().try_for_each(Arena::trim)?)
    }

    /// Starts or ends a log of what happens to its memory. The log opens with the budget and the
    /// live blocks, and grows in host memory until [`Device::take_events`] empties it.
    pub fn log_events(&self, on: bool) {
        self.arenas().for_each(|arena| arena.restart_event_log(if on { usize::MAX } else { 0 }));
    }

    /// What has been [logged](Device::log_events) since the last call, oldest first.
    pub fn take_events(&self) -> Vec<Event> {
        self.0.arena.take_events()
    }

    /// The same for its [host budget](DeviceBuilder::host_budget), which has a log of its own.
    pub fn take_host_events(&self) -> Vec<Event> {
        self.0.host_arena.as_ref().map(Arena::take_events).unwrap_or_default()
    }

    /// The lines that have read values back to the host, and how often each has.
    pub fn reads(&self) -> Vec<(&'static Location<'static>, u64)> {
        self.engine().reads()
    }

    /// With [`DeviceBuilder::guard_bytes`], names any block that a kernel has written outside of.
    pub fn check_guards(&self) -> Result<()> {
        let _engine = self.engine();
        Ok(self.arenas().try_for_each(Arena::check_guards)?)
    }

    /// For tests of recovery: lets `after` more allocations succeed, then fails one.
    pub fn fail_allocation(&self, after: Option<u64>) {
        self.0.arena.fail_allocation(after);
    }

    /// Whether `f32` products made now may use TF32.
    pub(crate) fn tf32(&self) -> bool {
        self.0.precision == Precision::Tf32 && !scope::current().full_precision
    }

    fn arenas(&self) -> impl Iterator<Item = &Arena> {
        [&self.0.arena].into_iter().chain(&self.0.host_arena)
    }

    pub(crate) fn has_host_budget(&self) -> bool {
        self.0.host_arena.is_some()
    }

    pub(crate) fn identity(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Device {}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.kind().fmt(f)
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({self})")
    }
}
