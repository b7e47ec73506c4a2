//! Choosing and opening a device.

use std::str::FromStr;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use gpu_alloc::{Arena, Block, ByteSize, Purpose, Tag};
use parking_lot::Mutex;

use super::{Device, Generator, Shared};
use crate::backend::cpu::Cpu;
use crate::backend::cuda::{Cuda, WORKSPACE_BYTES};
use crate::backend::dry_run::DryRun;
use crate::backend::{Backend, Hardware, Rings};
use crate::base::{DeviceKind, NarrowConv, Precision, Result, ensure};
use crate::engine::{Engine, Settings, Spill};

/// What the rings are sized for with no budget. Most cards have more, so a dry run can know it.
const ASSUMED_BUDGET: usize = 3 << 30;
/// How much of them is used under [`DeviceBuilder::link_stress`].
const TINY_RINGS: usize = 32 << 10;

/// A device that is yet to be opened. It parses from `auto`, `cuda`, `cuda:N`, `cpu` or `dry-run`.
#[derive(Clone, Debug)]
#[must_use]
pub struct DeviceBuilder {
    /// `None` is the first GPU if there is one, else the CPU.
    kind: Option<DeviceKind>,
    /// Whether it allocates as the CPU does, which a dry run can too.
    like_cpu: bool,
    budget: Option<ByteSize>,
    host_budget: Option<ByteSize>,
    link_rate: ByteSize,
    link_stress: Option<u64>,
    seed: u64,
    precision: Precision,
    settings: Settings,
    max_graph_ops: usize,
    threads: Option<usize>,
    guard_bytes: bool,
    cudnn: bool,
    replay: bool,
    narrow_conv: NarrowConv,
    on_chip: Option<bool>,
}

impl DeviceBuilder {
    pub(super) fn new(kind: Option<DeviceKind>) -> Self {
        Self {
            kind,
            like_cpu: kind == Some(DeviceKind::Cpu),
            budget: None,
            host_budget: None,
            link_rate: ByteSize(50 << 30),
            link_stress: None,
            seed: 0,
            precision: Precision::F32,
            settings: Settings { fusion: true, recompute: true, max_recompute: 20.0 },
            max_graph_ops: 8_000_000,
            threads: None,
            guard_bytes: false,
            cudnn: true,
            replay: true,
            narrow_conv: NarrowConv::Auto,
            on_chip: None,
        }
    }

    /// A [dry run](Device::dry_run) with these settings and no budget but the host's. It allocates
    /// as the CPU does if that is what was asked for, and otherwise as a GPU does.
    pub fn dry(self) -> Self {
        Self { kind: Some(DeviceKind::DryRun), budget: None, ..self }
    }

    /// The most memory that the device may hold. The default is what the hardware can give.
    pub fn budget(self, budget: ByteSize) -> Self {
        Self { budget: Some(budget), ..self }
    }

    /// The most of the host's memory that may hold what does not fit the device: weights, optimizer
    /// state, gradients, data or activations. Results are the same. The default is 0, which turns it off.
    ///
    /// A GPU then keeps a twelfth of the budget that it is opened with for transfers, up to 768 MiB.
    pub fn host_budget(self, budget: ByteSize) -> Self {
        Self { host_budget: Some(budget).filter(|budget| budget.0 > 0), ..self }
    }

    /// What the link to the host moves each way in a second. It changes only the estimates in
    /// [`Activity`](super::Activity). The default, 50 GiB, is that of PCIe 5 x16.
    pub fn link_rate(self, per_second: ByteSize) -> Self {
        Self { link_rate: per_second, ..self }
    }

    /// Brings out races: a GPU's rings are tiny, and each stream of its transfers is held up at random.
    #[doc(hidden)]
    pub fn link_stress(self, seed: u64) -> Self {
        Self { link_stress: Some(seed), ..self }
    }

    /// Seeds the device's generator. The default is 0.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// The arithmetic of matrix products and convolutions. The default is true `f32`.
    pub fn precision(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }

    /// Whether activations are dropped and recomputed to stay in the budget. On by default.
    pub fn recompute(self, recompute: bool) -> Self {
        Self { settings: Settings { recompute, ..self.settings }, ..self }
    }

    /// A step runs out of memory once recomputing has cost `factor` times its own work. The
    /// default is 20.
    pub fn max_recompute(self, factor: f64) -> Self {
        Self { settings: Settings { max_recompute: factor, ..self.settings }, ..self }
    }

    /// Whether pointwise ops are inlined into what reads them. On by default; results are the same.
    pub fn fusion(self, fusion: bool) -> Self {
        Self { settings: Settings { fusion, ..self.settings }, ..self }
    }

    /// How many ops may wait for a backward pass, each taking about 1 KiB of host memory. The
    /// default is 8 million.
    pub fn max_graph_ops(self, max_graph_ops: usize) -> Self {
        Self { max_graph_ops, ..self }
    }

    /// How many threads the CPU device uses; results are the same. The default is one a core.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads: Some(threads), ..self }
    }

    /// Whether a GPU convolves with cuDNN 9, if a copy supports the card. On by default. Without
    /// it, convolutions are matrix products: slower, and in the same memory.
    pub fn cudnn(self, cudnn: bool) -> Self {
        Self { cudnn, ..self }
    }

    /// Whether launches that repeat go to a GPU as CUDA graphs. On by default; results are the same.
    pub fn replay(self, replay: bool) -> Self {
        Self { replay, ..self }
    }

    /// Overrules the choice between the narrow Conv1d kernels and cuDNN, to compare them. The
    /// default is [`NarrowConv::Auto`].
    pub fn narrow_conv(self, narrow_conv: NarrowConv) -> Self {
        Self { narrow_conv, ..self }
    }

    /// Overrules the choice of whether recurrent weights that fit in registers are held there, to compare.
    #[doc(hidden)]
    pub fn recur_on_chip(self, on_chip: bool) -> Self {
        Self { on_chip: Some(on_chip), ..self }
    }

    /// Poisons fresh memory and surrounds each block with bytes that [`Device::check_guards`]
    /// verifies. It is slow, and meant for testing kernels.
    pub fn guard_bytes(self, guard_bytes: bool) -> Self {
        Self { guard_bytes, ..self }
    }

    /// Opens the device, with an arena, a stream and a generator of its own.
    #[track_caller]
    pub fn open(self) -> Result<Device> {
        let factor = self.settings.max_recompute;
        ensure!(factor >= 0.0, "Device::open", "max_recompute is {factor}, and must be 0 or more");
        ensure!(self.threads != Some(0), "Device::open", "threads must be 1 or more");
        ensure!(self.link_rate.0 > 0, "Device::open", "link_rate must be above 0");
        let mut no_gpu = None;
        let gpu = match self.kind {
            Some(DeviceKind::Cuda(ordinal)) => {
                Some(self.with_arena(Cuda::new(ordinal, self.replay)?)?)
            }
            Some(_) => None,
            None => Cuda::new(0, self.replay)
                .and_then(|cuda| self.with_arena(cuda.with_libraries()?))
                .map_err(|error| no_gpu = Some(error))
                .ok(),
        };
        let found = if gpu.is_some() { DeviceKind::Cuda(0) } else { DeviceKind::Cpu };
        let kind = self.kind.unwrap_or(found);

        let (arena, description, mut backend): (_, _, Box<dyn Backend>) = match (gpu, kind) {
            (Some((cuda, arena)), _) => (arena, cuda.card().to_owned(), Box::new(cuda)),
            (None, DeviceKind::DryRun) => {
                (self.arena(kind).dry_run()?, "no hardware".into(), Box::<DryRun>::default())
            }
            (None, _) => {
                let cpu = Cpu::new(self.threads)?;
                let plural = if cpu.threads() == 1 { "" } else { "s" };
                let description = format!("{} thread{plural}", cpu.threads());
                (self.arena(kind).host()?, description, Box::new(cpu))
            }
        };
        let allocates_as = if self.like_cpu { DeviceKind::Cpu } else { kind };
        let is_card = allocates_as != DeviceKind::Cpu;
        let tag = Tag::here(Purpose::Workspace).with_label("Device::open");
        let spill = match self.host_budget {
            Some(budget) => {
                let share =
                    self.budget.map_or(arena.stats().limit.min(ASSUMED_BUDGET), |budget| budget.0);
                let rings =
                    arena.allocate(if is_card { Rings::within(share).bytes } else { 0 }, tag)?;
                let host = self.host_arena(kind, &mut *backend, &rings, budget)?;
                Some(Spill::new(host, rings, self.link_rate.0 as f64))
            }
            None => None,
        };
        let workspace = arena.allocate(if is_card { WORKSPACE_BYTES } else { 0 }, tag)?;
        let (workspace_bytes, host_arena) =
            (arena.stats().live, spill.as_ref().map(|spill| spill.arena.clone()));
        Ok(Device(Arc::new(Shared {
            kind,
            allocates_as,
            description,
            no_gpu,
            precision: self.precision,
            narrow_conv: self.narrow_conv,
            on_chip: self.on_chip,
            workspace_bytes,
            max_graph_ops: self.max_graph_ops,
            graph_ops: AtomicUsize::new(0),
            generator: Generator::new(self.seed),
            engine: Mutex::new(Engine::new(
                backend,
                arena.clone(),
                workspace,
                spill,
                self.settings,
            )),
            arena,
            host_arena,
        })))
    }

    fn arena(&self, kind: DeviceKind) -> gpu_alloc::Builder {
        let arena = Arena::builder().name(kind.to_string()).guard_bytes(self.guard_bytes);
        match self.budget {
            Some(budget) => arena.budget(budget),
            None => arena,
        }
    }

    #[track_caller]
    fn host_arena(
        &self,
        kind: DeviceKind,
        backend: &mut dyn Backend,
        rings: &Block,
        budget: ByteSize,
    ) -> Result<Arena> {
        let builder =
            Arena::builder().name(format!("the host of {kind}")).guard_bytes(self.guard_bytes);
        let (arena, beside) = match backend.hardware() {
            Hardware::Cuda(cuda) => {
                let stream = cuda.open_link(
                    rings.pin().address(),
                    Rings { bytes: self.link_stress.map_or(rings.len(), |_| TINY_RINGS) },
                    self.link_stress,
                )?;
                (builder.page_locked(&stream)?, 0)
            }
            Hardware::Cpu(_) => (builder.host()?, self.budget.unwrap_or_default().0),
            Hardware::None(_) => (builder.dry_run()?, 0),
        };
        let free = ByteSize(arena.stats().limit.saturating_sub(beside));
        ensure!(
            budget <= free || kind == DeviceKind::DryRun,
            "Device::open",
            "a host budget of {budget} is more than the {free} that this process can have"
        );
        arena.set_budget(Some(budget))?;
        Ok(arena)
    }

    /// The last steps of opening a GPU, which fail on a card that cannot hold an arena.
    fn with_arena(&self, mut cuda: Cuda) -> Result<(Cuda, Arena)> {
        if !self.cudnn {
            cuda.forgo_cudnn();
        }
        let kind = DeviceKind::Cuda(cuda.stream().context().ordinal());
        let arena = self.arena(kind).cuda(cuda.stream())?;
        Ok((cuda, arena))
    }
}

impl FromStr for DeviceBuilder {
    type Err = ParseDeviceError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let name = text.trim().to_ascii_lowercase();
        let ordinal = name.strip_prefix("cuda:").and_then(|ordinal| ordinal.parse().ok());
        match (name.as_str(), ordinal) {
            ("auto", _) => Ok(Device::auto()),
            ("cpu", _) => Ok(Device::cpu()),
            ("dry-run", _) => Ok(Device::dry_run()),
            ("cuda", _) => Ok(Device::cuda(0)),
            (_, Some(ordinal)) => Ok(Device::cuda(ordinal)),
            _ => Err(ParseDeviceError(text.to_owned())),
        }
    }
}

/// Text that names no device.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0:?} is not a device: expected auto, cuda, cuda:N, cpu or dry-run")]
pub struct ParseDeviceError(String);
