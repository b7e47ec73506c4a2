//! One device's values: each is bytes in the arena, a recipe for them, or both.
//!
//! The engine is plain single-threaded data behind the device's mutex. It owns no tensors, so
//! dropping one never re-enters it, and it walks its graph with explicit stacks.
//!
//! - [`graph`]: who keeps a value alive, and what happens when nobody does.
//! - [`lease`]: how long a recipe outlives its first run.
//! - [`layouts`]: the layouts that recipes share.
//! - [`fuse`]: which recipes are inlined into the kernel that reads them.
//! - [`realize`]: which recipes to run for a value, and in what order.
//! - [`execute`]: running one of them.
//! - [`settle`]: letting go of inputs that only a recipe keeps alive.
//! - [`evict`]: dropping bytes that can be rebuilt, when the budget is reached.
//! - [`cost`]: how long work takes, by a model.
//! - [`steps`]: how much a step may recompute, and whether steps repeat.
//! - [`write`]: changing parameters in place.
//! - [`host`]: copies to and from the host, and faults.

mod cost;
mod evict;
mod execute;
mod fuse;
mod graph;
mod host;
mod layouts;
mod lease;
mod realize;
mod recipe;
mod settle;
mod steps;
mod write;

use gpu_alloc::{Arena, Block};
use slotmap::SlotMap;

use crate::backend::{Backend, Counters};
pub(crate) use cost::Effort;
pub(crate) use graph::{Links, ValueIds};
pub(crate) use host::Checked;
pub(crate) use lease::Keep;
pub(crate) use recipe::{Kernel, Launch, Output, Pointwise, Read, Reads, Reduction, Work};
pub(crate) use write::{PreparedWrites, Source, Write};

slotmap::new_key_type! {
    pub(crate) struct ValueId;
    pub(crate) struct RecipeId;
}

/// The switches that a device is opened with.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Settings {
    pub fusion: bool,
    pub recompute: bool,
    /// How many times a step's own work may be spent on recomputing.
    pub max_recompute: f64,
}

pub(crate) struct Engine {
    // Dropped first, so that queued work ends before its memory goes.
    backend: Box<dyn Backend>,
    arena: Arena,
    workspace: Block,
    settings: Settings,
    values: SlotMap<ValueId, graph::Value>,
    recipes: SlotMap<RecipeId, graph::Recipe>,
    /// How many recipes there have ever been.
    recorded: u64,
    leases: lease::Leases,
    layouts: layouts::Layouts,
    /// Values that have lost a reason to live, and await [`Self::collect`].
    doubtful: Vec<ValueId>,
    /// Values with bytes that only recipes keep alive, and await [`Self::settle`].
    orphans: Vec<ValueId>,
    /// Removed kernels that may own tensors, and so are dropped after the mutex is released.
    pub(crate) discarded: Vec<Kernel>,
    /// Absent while a build has it.
    desk: Option<Box<realize::Desk>>,
    eviction: evict::Eviction,
    steps: steps::Steps,
    host: host::HostLog,
}

impl Engine {
    pub fn new(
        backend: Box<dyn Backend>,
        arena: Arena,
        workspace: Block,
        settings: Settings,
    ) -> Self {
        let eviction = evict::Eviction::new(arena.stats().budget.is_some());
        Self {
            backend,
            arena,
            workspace,
            settings,
            values: SlotMap::with_key(),
            recipes: SlotMap::with_key(),
            recorded: 0,
            leases: lease::Leases::default(),
            layouts: layouts::Layouts::default(),
            doubtful: Vec::new(),
            orphans: Vec::new(),
            discarded: Vec::new(),
            desk: None,
            eviction,
            steps: steps::Steps::default(),
            host: host::HostLog::default(),
        }
    }

    pub fn settings(&self) -> Settings {
        self.settings
    }

    pub fn counters(&self) -> Counters {
        self.backend.counters()
    }

    pub fn card_used(&self) -> Option<usize> {
        self.backend.card_used()
    }

    pub fn recipe_count(&self) -> usize {
        self.recipes.len()
    }
}
