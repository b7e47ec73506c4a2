#![allow(dead_code, reason = "each test program uses a part")]

pub mod model;

use gpu_alloc::{Arena, Block, Builder, ByteSize, Error, OutOfMemory, Purpose, Result, Tag};
use std::{fmt::Debug, sync::LazyLock};

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;
pub const PAGE: usize = 2 * MIB;

pub fn budget(bytes: usize) -> Builder {
    Arena::builder().budget(ByteSize(bytes))
}

#[track_caller]
pub fn allocate(arena: &Arena, bytes: usize) -> Result<Block> {
    arena.allocate(bytes, Tag::here(Purpose::Other))
}

#[track_caller]
pub fn out_of_memory<T: Debug>(result: Result<T>) -> OutOfMemory {
    match result {
        Err(Error::OutOfMemory(error)) => *error,
        other => panic!("expected to be out of memory, got {other:?}"),
    }
}

/// A xorshift generator.
pub fn random(mut state: u64) -> impl FnMut() -> usize {
    move || {
        state ^= state << 13;
        state ^= state >> 7;
        state ^= state << 17;
        (state >> 16) as usize
    }
}

/// A block full of noise that it can check. The noise repeats after an odd number of bytes, so
/// no misplaced copy can pass for it.
#[derive(Debug)]
pub struct Filled {
    pub block: Block,
    seed: usize,
}

impl Filled {
    #[track_caller]
    pub fn new(arena: &Arena, bytes: usize, seed: usize) -> Result<Self> {
        let filled = Self { block: allocate(arena, bytes)?, seed };
        filled.chunks().try_for_each(|(offset, noise)| filled.block.write(offset, noise))?;
        Ok(filled)
    }

    #[track_caller]
    pub fn check(&self) {
        let mut found = Vec::new();
        for (offset, noise) in self.chunks() {
            found.resize(noise.len(), 0);
            self.block.read(offset, &mut found).unwrap();
            assert!(found == noise, "{:?} changed, in the chunk at {offset}", self.block);
        }
    }

    fn chunks(&self) -> impl Iterator<Item = (usize, &'static [u8])> {
        const PERIOD: usize = 4 * MIB + 1;
        static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
            std::iter::repeat_with(random(1)).take(PERIOD + MIB).map(|n| n as u8).collect()
        });
        let (noise, len) = (&NOISE[self.seed % MIB..], self.block.len());
        (0..len).step_by(PERIOD).map(move |at| (at, &noise[..PERIOD.min(len - at)]))
    }
}

/// Makes `arena`, which is empty, slide a block of `bytes` down by exactly `gap`, and checks it
/// and its neighbours.
pub fn check_move(arena: &Arena, bytes: usize, gap: usize) {
    let total = (bytes + gap + 512).next_multiple_of(PAGE);
    arena.set_budget(Some(ByteSize(total))).unwrap();
    let below = Filled::new(arena, total - (bytes + gap + 512), 1).unwrap();
    let hole = allocate(arena, gap).unwrap();
    let moving = Filled::new(arena, bytes, gap / 256 + 2).unwrap();
    let other_hole = allocate(arena, 256).unwrap();
    let above = Filled::new(arena, 256, 0).unwrap();
    drop((hole, other_hole));

    let before = arena.stats();
    let opened = Filled::new(arena, gap + 256, 3).unwrap();
    assert_eq!(arena.stats().moves - before.moves, 1);
    assert_eq!(arena.stats().moved_bytes - before.moved_bytes, bytes as u64);
    [below, moving, above, opened].iter().for_each(Filled::check);
}

/// Opens room by moving one block up, past a large one that a slide would have to move too.
pub fn check_evacuation(open: impl Fn(Builder) -> Arena) {
    let arena = open(budget(64 * MIB));
    let [before, moved, after, wall, far] =
        [4, 4, 4, 48, 4].map(|mib| allocate(&arena, mib * MIB).unwrap());
    let bytes: Vec<u8> = (0..moved.len()).map(|index| (index % 251) as u8).collect();
    moved.write(0, &bytes).unwrap();
    drop((before, after, far));
    let moved_before = arena.stats().moved_bytes;
    let opened = allocate(&arena, 12 * MIB).unwrap();
    opened.write(0, &vec![0; opened.len()]).unwrap();
    assert!(arena.stats().moved_bytes - moved_before < 5 * MIB as u64);
    assert!(moved.pin().address() > wall.pin().address());
    let mut found = vec![0; bytes.len()];
    moved.read(0, &mut found).unwrap();
    assert!(found == bytes);
}
