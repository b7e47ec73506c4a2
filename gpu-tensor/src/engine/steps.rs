//! The accounts of training steps: how much each may recompute, and whether they repeat.
//!
//! A dry run of a few steps speaks for a run of millions only if later steps do just what earlier
//! ones did. So all that a step allocates, evicts and runs goes into a fingerprint, and a step
//! whose fingerprint has been seen before is *steady*.

use std::collections::VecDeque;
use std::hash::{Hash, Hasher};

use rustc_hash::FxHasher;

use super::Engine;
use crate::backend::Direction;
use crate::base::Result;
use crate::primitives::cost::Nanoseconds;

/// The longest cycle of unlike steps that is recognised, such as a GAN's critic and generator. A
/// longer one would only take longer to search for.
const LONGEST_CYCLE: usize = 64;

/// The clock starts here, so that time 0 is long before any run, however short.
const FIRST_TICK: Nanoseconds = 1 << 60;

/// Counts since the device was opened.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Totals {
    pub evictions: u64,
    pub evicted_bytes: u64,
    pub recomputed_ops: u64,
    /// Over the link to the host's arena, by transfers and by kernels.
    pub uploaded_bytes: u64,
    pub downloaded_bytes: u64,
    /// Of first runs.
    pub fresh_time: Nanoseconds,
    /// Of the others.
    pub repeated_time: Nanoseconds,
}

#[derive(Default)]
pub(super) struct Steps {
    pub totals: Totals,
    /// The totals when the present allowance for recomputing began.
    allowance_start: Totals,
    /// The most work of any earlier step, since its results may be rebuilt during this one.
    largest_step: Nanoseconds,
    /// Of those allocated in this pass.
    pub largest_block: usize,
    /// The clock when the last step ended.
    step_start: Nanoseconds,
    fingerprint: FxHasher,
    /// The latest last.
    ended: VecDeque<StepEnd>,
}

struct StepEnd {
    fingerprint: u64,
    /// Since the device was opened: the time of first runs, and that of rebuilds, moves and the link.
    own_time: Nanoseconds,
    added_time: Nanoseconds,
}

impl Steps {
    /// The modelled time so far. Only its differences matter, so it can wrap.
    pub fn clock(&self) -> Nanoseconds {
        FIRST_TICK.wrapping_add(self.totals.fresh_time).wrapping_add(self.totals.repeated_time)
    }

    pub fn note_run(&mut self, time: Nanoseconds, is_first: bool) {
        let totals = &mut self.totals;
        let total = if is_first { &mut totals.fresh_time } else { &mut totals.repeated_time };
        *total = total.saturating_add(time);
        totals.recomputed_ops += u64::from(!is_first);
        self.fingerprint.write_u64(time);
    }

    pub fn note_allocation(&mut self, bytes: usize) {
        self.largest_block = self.largest_block.max(bytes);
        self.fingerprint.write_usize(bytes);
    }

    pub fn note_eviction(&mut self, bytes: usize) {
        self.totals.evictions += 1;
        self.totals.evicted_bytes = self.totals.evicted_bytes.saturating_add(bytes as u64);
        self.fingerprint.write_usize(!bytes);
    }

    pub fn note_crossing(&mut self, direction: Direction, bytes: usize) {
        let Totals { uploaded_bytes, downloaded_bytes, .. } = &mut self.totals;
        let total = if direction == Direction::ToCard { uploaded_bytes } else { downloaded_bytes };
        *total = total.saturating_add(bytes as u64);
        self.fingerprint.write_usize(bytes.rotate_left(1 + direction as u32));
    }

    /// Whether recomputing has taken more than `factor` times the step's own work.
    pub fn has_recomputed_over(&self, factor: f64) -> bool {
        let Self { totals, allowance_start: start, .. } = self;
        let own = (totals.fresh_time - start.fresh_time).max(self.largest_step);
        (totals.repeated_time - start.repeated_time) as f64 > factor * own as f64
    }

    /// If the last step was steady, how many times as long the budget has made the steps since the
    /// first that was like it.
    pub fn steady_slowdown(&self) -> Option<f64> {
        let mut earlier = self.ended.iter();
        let last = earlier.next_back()?;
        let like = earlier.find(|step| step.fingerprint == last.fingerprint)?;
        let (own, added) = (last.own_time - like.own_time, last.added_time - like.added_time);
        Some(1.0 + added as f64 / own.max(1) as f64)
    }
}

impl Engine {
    pub fn totals(&self) -> Totals {
        self.steps.totals
    }

    pub fn steady_slowdown(&self) -> Option<f64> {
        self.steps.steady_slowdown()
    }

    /// Follows the end of the last op that was waiting for a backward pass, or an update. It starts
    /// a new allowance for recomputing, and leaves nothing that could sway the next step's choices.
    pub fn end_pass(&mut self) {
        self.drop_provisional_recipes();
        self.restart_eviction();
        let steps = &mut self.steps;
        (steps.largest_block, self.leases.held_bytes) = (0, 0);
        let own = steps.totals.fresh_time - steps.allowance_start.fresh_time;
        (steps.largest_step, steps.allowance_start) = (steps.largest_step.max(own), steps.totals);
    }

    /// Marks the end of a step: weights have been updated.
    pub fn end_step(&mut self) -> Result<()> {
        self.end_pass();
        self.pack_once()?;
        self.drain_link();
        self.restart_spare();
        let now = self.steps.clock();
        let start = std::mem::replace(&mut self.steps.step_start, now);
        self.age_values_idle_since(start);
        let (live, moving_time) = (self.arena.stats().live, self.moving_time());
        let host = self.host_side().map(|spill| (spill.arena.stats().live, spill.waiting_time()));
        let (on_host, waiting_time) = host.unwrap_or_default();
        let Steps { totals, fingerprint, ended, .. } = &mut self.steps;
        (live, on_host).hash(fingerprint);
        if ended.len() > LONGEST_CYCLE {
            ended.pop_front();
        }
        ended.push_back(StepEnd {
            fingerprint: std::mem::take(fingerprint).finish(),
            own_time: totals.fresh_time,
            added_time: totals
                .repeated_time
                .saturating_add(moving_time)
                .saturating_add(waiting_time),
        });
        self.backend.submit()
    }
}
