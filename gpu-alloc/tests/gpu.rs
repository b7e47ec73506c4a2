//! The CUDA backing on a real card.

mod common;

use common::*;
use cuda_sys::{Context, DeviceBuffer, Stream};
use gpu_alloc::{Arena, Cause, Error};
use parking_lot::{Mutex, MutexGuard};

/// A stream on card 0. These tests watch the card's free memory, so they take turns.
fn card() -> (MutexGuard<'static, ()>, Stream) {
    static TURN: Mutex<()> = Mutex::new(());
    (TURN.lock(), Stream::new(&Context::new(0).unwrap()).unwrap())
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_contents_survive_moves_of_any_size_and_gap() {
    const TILE: usize = 32 * KIB;
    let (_turn, stream) = card();
    let arena = Arena::builder().cuda(&stream).unwrap();
    let around_tiles = [256, 512, TILE - 256, TILE, TILE + 256, 3 * TILE + 4 * KIB, MIB];
    // The largest has more tiles than any card runs at once.
    for bytes in around_tiles.into_iter().chain([70 * MIB + 256]) {
        for gap in around_tiles.into_iter().chain([20 * MIB - 256]) {
            check_move(&arena, bytes, gap);
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_contents_survive_a_move_of_several_launches() {
    let (_turn, stream) = card();
    check_move(&Arena::builder().cuda(&stream).unwrap(), 1030 * MIB + 256, 256);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_moves_queue_behind_work_that_has_not_run() {
    let (_turn, stream) = card();
    let arena = budget(64 * MIB).cuda(&stream).unwrap();
    let mut random = random(5);
    let mut blocks = Vec::new();
    for value in (0..=u8::MAX).cycle().take(1000) {
        let bytes = 1 + random() % (8 * MIB);
        while arena.available() < bytes {
            blocks.swap_remove(random() % blocks.len());
        }
        let block = allocate(&arena, bytes).unwrap();
        // SAFETY: the range is the block's, and is used on the arena's stream.
        unsafe { stream.fill(arena.hold().address(&block), value, bytes) }.unwrap();
        blocks.push((block, value));
    }
    assert!(arena.stats().moves > 100);
    for (block, value) in blocks {
        let mut found = vec![!value; block.len()];
        block.read(0, &mut found).unwrap();
        assert!(found == vec![value; block.len()]);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_matches_the_model() {
    let (_turn, stream) = card();
    model::run(20, false, |builder| builder.cuda(&stream).unwrap());
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_guards_catch_a_one_byte_overrun() {
    let (_turn, stream) = card();
    let arena = Arena::builder().guard_bytes(true).cuda(&stream).unwrap();
    let block = allocate(&arena, 1001).unwrap();
    arena.check_guards().unwrap();
    // SAFETY: the extra byte is a guard, which is mapped.
    unsafe { stream.fill(block.pin().address(), 0, 1002) }.unwrap();
    drop(block);
    assert!(matches!(arena.check_guards(), Err(Error::GuardsOverwritten { .. })));
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_trimming_raises_the_drivers_free_memory() {
    let (_turn, stream) = card();
    let free = || stream.context().memory_info().unwrap().free;
    let arena = Arena::builder().cuda(&stream).unwrap();
    let model = allocate(&arena, 1024 * MIB).unwrap();
    let kept = Filled::new(&arena, 3 * MIB, 0).unwrap();
    drop(model);
    let (free_before, reserved_before) = (free(), arena.stats().reserved);
    arena.trim().unwrap();
    assert_eq!(arena.stats().reserved, 4 * MIB);
    // The driver's own page tables come and go too.
    let (gained, given) = (free() - free_before, reserved_before - 4 * MIB);
    assert!(gained.abs_diff(given) <= 2 * PAGE, "gave {given} bytes, and {gained} came free");
    kept.check();
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_filling_the_card_fails_cleanly_and_recovers() {
    let (_turn, stream) = card();
    let context = stream.context();
    let (arena, free) =
        (Arena::builder().cuda(&stream).unwrap(), context.memory_info().unwrap().free);
    let kept = Filled::new(&arena, MIB, 0).unwrap();
    let fill = || {
        let blocks: Vec<_> = std::iter::from_fn(|| allocate(&arena, 256 * MIB).ok()).collect();
        let error = out_of_memory(allocate(&arena, 256 * MIB));
        assert!(error.live > free / 10 * 8 && error.live + 256 * MIB > error.limit, "{error}");
        DeviceBuffer::new(context, 64 * MIB).expect("headroom for libraries");
        blocks.len()
    };
    assert_eq!([fill(), fill()], [fill(); 2]);
    assert_eq!(arena.stats().live, MIB);
    arena.trim().unwrap();

    let rival = DeviceBuffer::new(context, free - 512 * MIB).unwrap();
    assert_eq!(out_of_memory(allocate(&arena, 1024 * MIB)).cause, Cause::OtherProcesses);
    drop(rival);
    allocate(&arena, 1024 * MIB).unwrap();
    kept.check();
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_contents_survive_an_evacuation() {
    let (_turn, stream) = card();
    check_evacuation(|builder| builder.cuda(&stream).unwrap());
}
