//! The runs that have repeated, as CUDA graphs.

use std::hash::BuildHasher;

use cuda_sys::{Graph, Result, Stream};
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

use super::Run;

/// A shorter run is launched as quickly without a graph.
const MIN_LAUNCHES: usize = 4;
/// The most launches that the graphs hold together. 10,000 take 24 MiB of the card.
const MAX_KEPT_LAUNCHES: usize = 20_000;
/// A graph makes way once this many launches have passed without it. Dropping the least recently
/// used sooner would leave a step that is longer than the cache with no hits at all.
const STALE_AFTER: u64 = 100 * MAX_KEPT_LAUNCHES as u64;
/// Past this many runs that were seen once, they are all forgotten.
const MAX_SEEN: usize = 1 << 16;

struct Kept {
    description: Box<[u32]>,
    graph: Graph,
    launches: usize,
    last_used: u64,
}

/// Both tables go by the hash of a run's description.
#[derive(Default)]
pub(super) struct Graphs {
    kept: FxHashMap<u64, Kept>,
    seen: FxHashSet<u64>,
    kept_launches: usize,
    /// Counts launches.
    clock: u64,
    replayed: u64,
}

impl Graphs {
    pub fn counts(&self) -> (u64, usize) {
        (self.replayed, self.kept_launches)
    }

    /// Launches `run`, as a graph if it has been seen before.
    pub fn launch(&mut self, run: &Run, stream: &Stream) -> Result<()> {
        if run.len() < MIN_LAUNCHES {
            return run.launch(stream);
        }
        self.clock += run.len() as u64;
        let hash = FxBuildHasher.hash_one(run.description());
        if !self.kept.contains_key(&hash) && self.is_repeat(hash) && self.has_room_for(run.len()) {
            // A failed capture has launched nothing, so the run can still go as it is.
            if let Ok(graph) = Graph::capture(stream, || run.launch(stream)) {
                self.kept_launches += run.len();
                self.kept.insert(
                    hash,
                    Kept {
                        description: run.description().into(),
                        graph,
                        launches: run.len(),
                        last_used: 0,
                    },
                );
            }
        }
        let Some(kept) =
            self.kept.get_mut(&hash).filter(|kept| *kept.description == *run.description())
        else {
            return run.launch(stream);
        };
        kept.last_used = self.clock;
        self.replayed += run.len() as u64;
        // SAFETY: it does exactly what `run` does, and `run` keeps the kernels and plans alive.
        unsafe { kept.graph.launch(stream) }
    }

    fn is_repeat(&mut self, hash: u64) -> bool {
        if self.seen.len() >= MAX_SEEN {
            self.seen.clear();
        }
        !self.seen.insert(hash)
    }

    fn has_room_for(&mut self, launches: usize) -> bool {
        if self.kept_launches + launches > MAX_KEPT_LAUNCHES {
            self.kept.retain(|_, kept| self.clock - kept.last_used < STALE_AFTER);
            self.kept_launches = self.kept.values().map(|kept| kept.launches).sum();
        }
        self.kept_launches + launches <= MAX_KEPT_LAUNCHES
    }
}
