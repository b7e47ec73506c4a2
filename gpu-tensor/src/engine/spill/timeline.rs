//! How long kernels wait for the link, by playing the rings' events at a given rate.
//!
//! Only estimates depend on this. What is spilled does not, so that a plan holds on any link.

use std::collections::VecDeque;

use crate::backend::{Direction, Rings};
use crate::primitives::cost::{LAUNCH, Nanoseconds, traffic};

/// With both directions busy, each byte of the lesser takes this share of its time from the greater.
const DUPLEX_LOSS: f64 = 0.25;

pub(super) struct Timeline {
    /// In all. With the time of the kernels themselves, it is the main stream's clock.
    pub waited: Nanoseconds,
    bytes_per_nanosecond: f64,
    /// The CPU has no rings, and copies at once.
    slot_bytes: Option<usize>,
    up: Lane,
    down: Lane,
}

struct Lane {
    busy_until: Nanoseconds,
    /// When each slot is free again, the next first.
    slots: VecDeque<Nanoseconds>,
}

impl Timeline {
    pub fn new(rings: Rings, bytes_per_second: f64) -> Self {
        let [up, down] =
            Rings::SLOTS.map(|slots| Lane { busy_until: 0, slots: vec![0; slots].into() });
        let slot_bytes = Some(rings.slot_bytes()).filter(|&bytes| bytes > 0);
        Self { waited: 0, bytes_per_nanosecond: bytes_per_second / 1e9, slot_bytes, up, down }
    }

    /// `clock` is the time that the kernels so far have taken.
    pub fn transfer(&mut self, direction: Direction, bytes: usize, clock: Nanoseconds) {
        let Some(slot_bytes) = self.slot_bytes else {
            return self.work_in_place([bytes, 0], clock);
        };
        let lane = if direction == Direction::ToCard { &mut self.up } else { &mut self.down };
        let mut now = clock.saturating_add(self.waited);
        for start in (0..bytes).step_by(slot_bytes) {
            let bytes = slot_bytes.min(bytes - start);
            let (crossing, copying) = (
                (bytes as f64 / self.bytes_per_nanosecond) as Nanoseconds,
                LAUNCH + traffic(2 * bytes),
            );
            let free = &mut lane.slots[0];
            if direction == Direction::ToCard {
                lane.busy_until = lane.busy_until.max(*free).saturating_add(crossing);
                now = now.max(lane.busy_until).saturating_add(copying);
                *free = now;
            } else {
                now = now.max(*free).saturating_add(copying);
                lane.busy_until = lane.busy_until.max(now).saturating_add(crossing);
                *free = lane.busy_until;
            }
            lane.slots.rotate_left(1);
        }
        self.waited = now - clock;
    }

    pub fn work_in_place(&mut self, [read, written]: [usize; 2], clock: Nanoseconds) {
        let bytes = read.max(written) as f64 + DUPLEX_LOSS * read.min(written) as f64;
        let start = self.waited.max(self.down.busy_until.saturating_sub(clock));
        self.waited = start.saturating_add((bytes / self.bytes_per_nanosecond) as Nanoseconds);
    }

    /// Waits for every transfer, and starts none before now.
    pub fn drain(&mut self, clock: Nanoseconds) {
        self.work_in_place([0, 0], clock);
        self.up.busy_until = clock.saturating_add(self.waited);
    }
}
