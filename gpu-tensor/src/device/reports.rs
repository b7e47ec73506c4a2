//! Reports of what a device holds and has done.

use std::fmt;

use gpu_alloc::{Arena, ByteSize, Holder, HolderTable, Purpose, Stats};

use super::Device;
use crate::base::DeviceKind;

/// A device's memory at one moment, in bytes. Displaying it gives a table.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Memory {
    /// The device that it describes.
    pub device: DeviceKind,
    /// In use, with each block rounded up to 256 bytes.
    pub live: usize,
    /// The most that has been live.
    pub peak_live: usize,
    /// Taken from the driver or the system.
    pub reserved: usize,
    /// The most that has been reserved.
    pub peak_reserved: usize,
    /// The budget, if one was set.
    pub budget: Option<usize>,
    /// The most that can be live: the budget, or less if that is all the hardware can give.
    pub limit: usize,
    /// The part of `live` that the device keeps for its libraries and transfers, for as long as it is open.
    pub workspace: usize,
    /// On a GPU, what is in use outside the budget: the context, the libraries, the graphs of
    /// repeated launches, and other processes.
    pub outside: Option<usize>,
    /// The launches that those graphs hold: 20,000 at most, which take about 48 MiB.
    pub launches_in_graphs: usize,
    /// The live bytes by call site, largest first.
    pub holders: Vec<Holder>,
    /// What it keeps on the host, if it has a [host budget](super::DeviceBuilder::host_budget).
    pub host: Option<HostMemory>,
}

/// What a device keeps within its host budget, in bytes.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct HostMemory {
    /// In use, with each block rounded up to 256 bytes.
    pub live: usize,
    /// The most that has been live.
    pub peak_live: usize,
    /// Taken from the system, and for a GPU locked in place.
    pub reserved: usize,
    /// The host budget.
    pub budget: usize,
    /// The live bytes by call site, largest first.
    pub holders: Vec<Holder>,
}

impl HostMemory {
    fn of(arena: &Arena) -> Self {
        let Stats { live, peak_live, reserved, budget, .. } = arena.stats();
        Self {
            live,
            peak_live,
            reserved,
            budget: budget.unwrap_or_default(),
            holders: arena.holders(),
        }
    }
}

impl Device {
    /// How much memory it holds, and who holds it.
    pub fn memory(&self) -> Memory {
        let (engine, arena) = (self.engine(), &self.0.arena);
        let stats = arena.stats();
        Memory {
            device: self.kind(),
            live: stats.live,
            peak_live: stats.peak_live,
            reserved: stats.reserved,
            peak_reserved: stats.peak_reserved,
            budget: stats.budget,
            limit: stats.limit,
            workspace: self.0.workspace_bytes,
            outside: engine.card_used().map(|used| used.saturating_sub(stats.reserved)),
            launches_in_graphs: engine.counters().in_graphs,
            holders: arena.holders().into_iter().filter(|holder| holder.bytes > 0).collect(),
            host: self.0.host_arena.as_ref().map(HostMemory::of),
        }
    }

    /// What it has done since it was opened.
    pub fn activity(&self) -> Activity {
        let engine = self.engine();
        let (counters, totals, stats) = (engine.counters(), engine.totals(), self.0.arena.stats());
        Activity {
            launches: counters.launches,
            replayed_launches: counters.replayed,
            kernels_loaded: counters.kernels_loaded,
            allocations: stats.allocations,
            moved_bytes: stats.moved_bytes,
            evictions: totals.evictions,
            evicted_bytes: totals.evicted_bytes,
            recomputed_ops: totals.recomputed_ops,
            modelled_seconds: totals.fresh_time as f64 / 1e9,
            recomputed_seconds: totals.repeated_time as f64 / 1e9,
            moved_seconds: engine.moving_time() as f64 / 1e9,
            uploaded_bytes: totals.uploaded_bytes,
            downloaded_bytes: totals.downloaded_bytes,
            link_seconds: engine.host_side().map_or(0.0, |spill| spill.waiting_time() as f64 / 1e9),
            steady_slowdown: engine.steady_slowdown(),
            recipes: engine.recipe_count(),
        }
    }
}

impl Memory {
    /// The live bytes that have this purpose.
    pub fn live_for(&self, purpose: Purpose) -> usize {
        self.holders
            .iter()
            .filter(|holder| holder.purpose == purpose)
            .map(|holder| holder.bytes)
            .sum()
    }
}

impl fmt::Display for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [live, peak, reserved] = [self.live, self.peak_live, self.reserved].map(ByteSize);
        write!(f, "{}: live {live}, peak {peak}, reserved {reserved}", self.device)?;
        if let Some(budget) = self.budget {
            write!(f, ", budget {}", ByteSize(budget))?;
        }
        if let Some(outside) = self.outside {
            let (outside, launches) = (ByteSize(outside), self.launches_in_graphs);
            write!(f, "; {outside} more on the card, with {launches} launches in graphs")?;
        }
        HolderTable(&self.holders).fmt(f)?;
        let Some(host) = &self.host else { return Ok(()) };
        let [live, peak, reserved, budget] =
            [host.live, host.peak_live, host.reserved, host.budget].map(ByteSize);
        write!(f, "\non the host: live {live}, peak {peak}, reserved {reserved}, budget {budget}")?;
        HolderTable(&host.holders).fmt(f)
    }
}

/// What a device has done since it was opened. The difference of two explains a slow step.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Activity {
    /// Kernels and library calls. The CPU and the dry run count one for each operation.
    pub launches: u64,
    /// Those of them that went as part of a CUDA graph.
    pub replayed_launches: u64,
    /// Kernels compiled, or read from the cache on disk.
    pub kernels_loaded: u64,
    /// Blocks allocated.
    pub allocations: u64,
    /// Bytes that the arena has moved to close holes.
    pub moved_bytes: u64,
    /// Tensors dropped, or sent to the host, to stay within the budget.
    pub evictions: u64,
    /// Their bytes.
    pub evicted_bytes: u64,
    /// Ops that were run again.
    pub recomputed_ops: u64,
    /// The modelled seconds of all first runs.
    pub modelled_seconds: f64,
    /// The modelled seconds of the ops that were run again.
    pub recomputed_seconds: f64,
    /// The modelled seconds of the arena's moves.
    pub moved_seconds: f64,
    /// Bytes that have come to the device from within its host budget, by copies or read in place.
    pub uploaded_bytes: u64,
    /// Those that have gone the other way.
    pub downloaded_bytes: u64,
    /// The modelled seconds for which kernels have waited for those, at the [link's rate](super::DeviceBuilder::link_rate).
    pub link_seconds: f64,
    /// How many times as long the budget makes a step, by the model, with recomputing, moves and the link.
    /// It is known once steps are steady: the last one, up to its update of weights, allocated,
    /// evicted and ran exactly what an earlier one did, and so will any number more like it.
    pub steady_slowdown: Option<f64>,
    /// Recipes held in host memory now.
    pub recipes: usize,
}
