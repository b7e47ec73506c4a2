//! One device's values, and what it takes to have each of them when it is read.
//!
//! An op that ran at once and kept its result could neither fuse with the next, nor give its memory
//! back for a while. So ops record *recipes* here, and a value is bytes in the arena, a recipe for
//! them, or both. To *realize* a value is to run what it takes to give it bytes.
//! `docs/architecture.md` follows one value through its life.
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
//! - [`spill`]: keeping bytes on the host instead, if there is a host budget.
//! - [`cost`]: how long work takes, by a model.
//! - [`steps`]: how much a step may recompute, and whether steps repeat.
//! - [`mod@write`]: changing parameters in place.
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
mod spill;
mod steps;
mod write;

use gpu_alloc::{Arena, Block};
use slotmap::SlotMap;

use crate::backend::{Backend, Counters};
pub(crate) use graph::{RecipeReads, ValueIds};
pub(crate) use lease::LEASED;
pub(crate) use recipe::{Invocation, Output, Pointwise, Read, Reads, Reduction, Work};
pub(crate) use spill::Spill;
pub(crate) use write::{NewBytes, PreparedWrites, Write};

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
    spill: Option<Spill>,
    settings: Settings,
    values: SlotMap<ValueId, graph::Value>,
    recipes: SlotMap<RecipeId, graph::Recipe>,
    /// The last number that was given to a value or a recipe.
    numbered: u64,
    leases: lease::Leases,
    layouts: layouts::Layouts,
    /// Values that have lost a reference, and await [`Self::collect`].
    maybe_dead: Vec<ValueId>,
    /// Values whose bytes only recipes keep alive, and which await [`Self::settle`].
    orphans: Vec<ValueId>,
    /// Removed primitives that may own tensors, and so are dropped after the mutex is released.
    pub(crate) discarded: Vec<Invocation>,
    /// Absent while a build has it.
    scheduler: Option<Box<realize::Scheduler>>,
    eviction: evict::Eviction,
    steps: steps::Steps,
    host: host::HostLog,
}

impl Engine {
    pub fn new(
        backend: Box<dyn Backend>,
        arena: Arena,
        workspace: Block,
        spill: Option<Spill>,
        settings: Settings,
    ) -> Self {
        let eviction = evict::Eviction::new(arena.stats().budget.is_some());
        Self {
            backend,
            arena,
            workspace,
            spill,
            settings,
            values: SlotMap::with_key(),
            recipes: SlotMap::with_key(),
            numbered: 0,
            leases: lease::Leases::default(),
            layouts: layouts::Layouts::default(),
            maybe_dead: Vec::new(),
            orphans: Vec::new(),
            discarded: Vec::new(),
            scheduler: None,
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
