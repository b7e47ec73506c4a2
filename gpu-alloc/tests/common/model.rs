//! Random operations on a real arena, checked against a list of sizes and against a dry run.

use super::{Filled, MIB, PAGE, allocate, budget};
use gpu_alloc::{Arena, Block, Builder, ByteSize, Cause, Error, Pin, Stats};
use proptest::test_runner::{Config, RngSeed, TestRunner};
use proptest::{collection::vec, prelude::*, sample::Index};

#[derive(Clone, Debug)]
enum Op {
    Allocate(usize),
    /// Asks for what is available, and this many bytes more.
    AllocateRest(usize),
    Free(Index),
    Pin(Index),
    Unpin(Index),
    Trim,
    SetBudget(usize),
}

fn budgets() -> impl Strategy<Value = usize> {
    // Whole pages leave no slack, and so force the most moves.
    prop_oneof![3 => (1..4usize).prop_map(|pages| pages * PAGE), 1 => 0..8 * MIB]
}

fn op() -> impl Strategy<Value = Op> {
    let size = prop_oneof![
        1 => Just(0), 4 => 1..2000usize, 12 => 1..MIB / 2, 1 => usize::MAX - 600..=usize::MAX,
    ];
    prop_oneof![
        20 => size.prop_map(Op::Allocate),
        6 => (0..2usize).prop_map(Op::AllocateRest),
        17 => any::<Index>().prop_map(Op::Free),
        1 => any::<Index>().prop_map(Op::Pin),
        2 => any::<Index>().prop_map(Op::Unpin),
        1 => Just(Op::Trim),
        1 => budgets().prop_map(Op::SetBudget),
    ]
}

struct Entry {
    real: Filled,
    dry: Block,
    pins: Vec<[Pin; 2]>,
}

struct Model {
    real: Arena,
    dry: Arena,
    guards: bool,
    /// Whether the real arena can give back any page, as the dry run does, even beside a pin.
    exact_pages: bool,
    budget: usize,
    entries: Vec<Entry>,
}

impl Model {
    fn live(&self) -> usize {
        self.entries.iter().map(|entry| entry.dry.len().next_multiple_of(256)).sum()
    }

    fn pinned(&self) -> bool {
        self.entries.iter().any(|entry| !entry.pins.is_empty())
    }

    fn apply(&mut self, op: &Op, seed: usize) {
        let count = self.entries.len();
        match *op {
            Op::Allocate(bytes) => self.allocate(bytes, seed),
            Op::AllocateRest(extra) => self.allocate(self.real.available() + extra, seed),
            Op::Free(_) | Op::Pin(_) if count == 0 => {}
            Op::Free(index) => self.entries.swap_remove(index.index(count)).real.check(),
            Op::Pin(index) => {
                let entry = &mut self.entries[index.index(count)];
                entry.pins.push([entry.real.block.pin(), entry.dry.pin()]);
            }
            Op::Unpin(index) => {
                let later = self.entries.iter_mut().skip(index.index(count + 1) / 2);
                later.filter_map(|entry| entry.pins.pop()).take(1).for_each(drop);
            }
            Op::Trim | Op::SetBudget(_) if self.pinned() && !self.exact_pages => {}
            Op::Trim => {
                self.real.trim().and(self.dry.trim()).unwrap();
                if !self.pinned() && !self.guards {
                    assert_eq!(self.real.stats().reserved, self.live().next_multiple_of(PAGE));
                }
            }
            Op::SetBudget(bytes) => self.set_budget(bytes),
        }
    }

    fn allocate(&mut self, bytes: usize, seed: usize) {
        let fits =
            self.live() as u128 + (bytes as u128).next_multiple_of(256) <= self.budget as u128;
        match (Filled::new(&self.real, bytes, seed), allocate(&self.dry, bytes)) {
            (Ok(real), Ok(dry)) if fits => self.entries.push(Entry { real, dry, pins: Vec::new() }),
            (Err(Error::OutOfMemory(error)), Err(_)) if !fits || self.pinned() => {
                assert_eq!(error.cause, if fits { Cause::Pins } else { Cause::Budget });
                assert_eq!(error.holders.iter().map(|h| h.bytes).sum::<usize>(), self.live());
            }
            outcome => panic!("{bytes} bytes, which fit: {fits}, gave {outcome:?}"),
        }
    }

    fn set_budget(&mut self, bytes: usize) {
        let fits = self.live() <= bytes;
        match [&self.real, &self.dry].map(|arena| arena.set_budget(Some(ByteSize(bytes)))) {
            [Ok(()), Ok(())] if fits => self.budget = bytes,
            [Err(Error::BudgetTooSmall { cause, .. }), Err(_)] if !fits || self.pinned() => {
                assert_eq!(cause, if fits { Cause::Pins } else { Cause::Budget });
            }
            outcome => panic!("a budget of {bytes}, which fits: {fits}, gave {outcome:?}"),
        }
    }

    fn check(&self) {
        let stats = self.real.stats();
        assert_eq!(stats, self.dry.stats());
        let Stats { live, blocks, budget, reserved, .. } = stats;
        assert_eq!((live, blocks, budget), (self.live(), self.entries.len(), Some(self.budget)));
        assert_eq!(self.real.available(), self.budget / 256 * 256 - live);
        assert!(self.guards || reserved < self.budget + PAGE);

        let (real, dry) = (self.real.hold(), self.dry.hold());
        let (mut bases, mut ranges) = (Vec::new(), Vec::new());
        for entry in &self.entries {
            let (address, offset) = (real.address(&entry.real.block), dry.address(&entry.dry));
            assert_eq!(address % 256, 0);
            assert!(entry.pins.iter().all(|[pin, _]| pin.address() == address));
            bases.push(address - offset);
            ranges.push(offset..offset + entry.dry.len() as u64);
        }
        assert!(bases.is_sorted_by(|a, b| a == b), "the dry run places blocks as the real one");
        ranges.sort_by_key(|range| (range.start, range.end));
        assert!(ranges.is_sorted_by(|a, b| a.end <= b.start), "blocks overlap: {ranges:?}");
        assert!(ranges.iter().all(|range| range.end <= reserved as u64));
    }
}

/// Runs `cases` seeded sequences on arenas from `open`.
pub fn run(cases: u32, exact_pages: bool, open: impl Fn(Builder) -> Arena) {
    let (rng_seed, failure_persistence) = (RngSeed::Fixed(7), None);
    let config = Config { cases, rng_seed, failure_persistence, ..Config::default() };
    let moves = std::cell::Cell::new(0);
    let inputs = (budgets(), proptest::bool::weighted(0.25), vec(op(), 0..400));
    let outcome = TestRunner::new(config).run(&inputs, |(bytes, guards, ops)| {
        let builder = budget(bytes).guard_bytes(guards);
        let (real, dry) = (open(builder.clone()), builder.dry_run().unwrap());
        let mut model =
            Model { real, dry, guards, exact_pages, budget: bytes, entries: Vec::new() };
        for (seed, op) in ops.iter().enumerate() {
            model.apply(op, seed);
            model.check();
        }
        model.entries.iter().for_each(|entry| entry.real.check());
        assert_eq!(model.real.check_guards().is_ok(), guards);
        model.entries.clear();
        model.check();
        moves.set(moves.get() + model.real.stats().moves);
        Ok(())
    });
    outcome.unwrap();
    assert!(moves.get() > 3 * u64::from(cases), "only {} moves were tried", moves.get());
}
