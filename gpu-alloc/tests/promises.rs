//! The budget holds, nothing fragments, nothing leaks, and running out is recoverable.

mod common;

use common::*;
use gpu_alloc::{Arena, Block, ByteSize, Cause, Error, Purpose, Tag};
use std::{sync::Barrier, thread};

#[test]
fn any_sequence_of_operations_matches_the_model() {
    model::run(200, true, |builder| builder.host().unwrap());
}

#[test]
fn contents_survive_overlapping_and_distant_moves() {
    let arena = Arena::builder().host().unwrap();
    for (bytes, gap) in [(256, 256), (MIB, 256), (MIB, MIB - 256), (MIB, MIB), (512, 3 * MIB)] {
        check_move(&arena, bytes, gap);
    }
}

#[test]
fn a_large_freed_block_can_be_had_again_after_small_ones_split_it() {
    let arena = budget(10 * MIB).host().unwrap();
    drop(allocate(&arena, 7 * MIB).unwrap());
    let small_and_spacer =
        |seed| (Filled::new(&arena, 100 * KIB, seed).unwrap(), allocate(&arena, MIB).unwrap());
    let (kept, spacers): (Vec<_>, Vec<_>) = (0..8).map(small_and_spacer).unzip();
    drop(spacers);
    allocate(&arena, 7 * MIB).unwrap();
    kept.iter().for_each(Filled::check);
}

#[test]
fn freeing_every_other_block_frees_half_the_budget() {
    let arena = budget(960 * MIB).dry_run().unwrap();
    let mut blocks: Vec<_> = (0..15_360).map(|_| allocate(&arena, 64 * KIB).ok()).collect();
    blocks.iter_mut().step_by(2).for_each(|block| *block = None);
    let _half = allocate(&arena, 480 * MIB).unwrap();
    assert_eq!((arena.available(), arena.stats().reserved), (0, 960 * MIB));
}

#[test]
fn running_out_leaves_nothing_behind_even_while_the_errors_are_kept() {
    let arena = budget(8110 * MIB).dry_run().unwrap();
    let mut errors = Vec::new();
    for _ in 0..100 {
        let mut layers = Vec::new();
        errors.extend(
            (0..100).find_map(|_| allocate(&arena, 400_000_000).map(|b| layers.push(b)).err()),
        );
        assert_eq!(layers.len(), 21);
        drop(layers);
        assert_eq!(arena.stats().live, 0);
    }
    assert_eq!(errors.len(), 100);
}

/// Replaces random blocks with new ones of up to `largest` bytes, about `count` being live.
fn churn(arena: &Arena, count: usize, largest: usize, mut check: impl FnMut()) {
    let mut random = random(3);
    let mut blocks: Vec<Option<Block>> = (0..count).map(|_| None).collect();
    for _ in 0..20_000 {
        let slot = &mut blocks[random() % count];
        *slot = None;
        let bytes = (random() % largest) >> (random() % 8);
        *slot = Some(allocate(arena, bytes.min(arena.available())).unwrap());
        check();
    }
}

#[test]
fn with_no_budget_reserved_stays_near_the_live_peak() {
    for (count, largest) in [(10, 2000 * MIB), (100, 100 * MIB), (3000, 10 * MIB)] {
        let arena = Arena::builder().dry_run().unwrap();
        churn(&arena, count, largest, || {
            let stats = arena.stats();
            assert!(stats.reserved <= stats.peak_live + stats.peak_live / 20 + 32 * MIB);
        });
        assert!(arena.stats().moves > 0);
    }
}

#[test]
fn a_full_arena_of_thousands_of_blocks_grants_all_that_is_available() {
    let arena = budget(64 * MIB).dry_run().unwrap();
    churn(&arena, 5000, 128 * KIB, || assert!(arena.stats().reserved <= 64 * MIB));
    assert_eq!(arena.stats().peak_live, 64 * MIB);
}

#[test]
fn among_very_many_blocks_a_free_counts_at_once() {
    const COUNT: usize = 2 * PAGE / 256;
    let arena = budget(2 * PAGE).host().unwrap();
    let mut blocks: Vec<_> =
        (0..COUNT).map(|seed| Filled::new(&arena, 256, seed).unwrap()).collect();
    let mut random = random(9);
    for count in 1..70 {
        (0..count).for_each(|_| blocks.swap_remove(random() % blocks.len()).check());
        let holders = arena.holders();
        assert_eq!(holders.iter().map(|holder| holder.blocks).sum::<usize>(), blocks.len());
        blocks.push(Filled::new(&arena, arena.available(), count).unwrap());
    }
    blocks.iter().for_each(Filled::check);

    arena.set_budget(Some(ByteSize(3 * PAGE))).unwrap();
    let beyond = allocate(&arena, MIB).unwrap();
    assert_eq!(arena.stats().reserved, 3 * PAGE);
    drop(beyond);
    arena.trim().unwrap();
    assert_eq!(arena.stats().reserved, 2 * PAGE);
}

#[test]
fn empty_blocks_cost_nothing_and_always_fit() {
    let arena = budget(0).host().unwrap();
    let block = allocate(&arena, 0).unwrap();
    block.write(0, &[]).and(block.read(0, &mut [])).unwrap();
    assert_ne!(block.pin().address(), 0);
    let stats = arena.stats();
    assert_eq!((stats.blocks, stats.live, stats.reserved), (1, 0, 0));
    assert_eq!(out_of_memory(allocate(&arena, 1)).cause, Cause::Budget);
}

#[test]
fn absurd_sizes_are_refused_under_any_budget() {
    for builder in [Arena::builder(), budget(usize::MAX), budget(usize::MAX).guard_bytes(true)] {
        for arena in [builder.clone().host().unwrap(), builder.dry_run().unwrap()] {
            let _first = allocate(&arena, 1).unwrap();
            for bytes in [usize::MAX, usize::MAX - 255, usize::MAX - 256, usize::MAX / 2] {
                assert_eq!(out_of_memory(allocate(&arena, bytes)).requested, bytes);
            }
            arena.set_budget(Some(ByteSize(usize::MAX))).unwrap();
            assert_eq!(arena.stats().live, 256);
        }
    }
}

#[test]
fn the_machine_limits_a_host_arena_and_not_a_dry_run() {
    let pebibyte = 1 << 50;
    let error = out_of_memory(allocate(&Arena::builder().host().unwrap(), pebibyte));
    assert_eq!((error.cause, error.budget), (Cause::Capacity, None));
    assert_eq!(allocate(&Arena::builder().dry_run().unwrap(), pebibyte).unwrap().len(), pebibyte);
}

#[test]
fn a_pin_that_splits_the_free_memory_is_named_as_the_cause() {
    let arena = budget(4 * MIB).host().unwrap();
    let [first, middle] = [MIB, MIB].map(|bytes| allocate(&arena, bytes).unwrap());
    drop(first);
    let pin = middle.pin();
    let error = out_of_memory(allocate(&arena, 3 * MIB));
    assert_eq!(error.cause, Cause::Pins);
    assert!(error.to_string().contains("pinned"));
    drop(pin);
    allocate(&arena, 3 * MIB).unwrap();
}

#[test]
fn with_no_budget_the_arena_grows_around_a_pin() {
    let arena = Arena::builder().dry_run().unwrap();
    let [first, middle] = [500 * MIB, 1].map(|bytes| allocate(&arena, bytes).unwrap());
    let _pin = middle.pin();
    drop(first);
    allocate(&arena, 501 * MIB).unwrap();
}

#[test]
fn a_pin_keeps_the_bytes_of_a_dropped_block() {
    let arena = budget(MIB).host().unwrap();
    let pin = allocate(&arena, MIB).unwrap().pin();
    assert_eq!(arena.available(), 0);
    drop(pin);
    assert_eq!(arena.available(), MIB);
}

#[test]
fn nothing_moves_under_a_hold_and_its_thread_does_not_block_itself() {
    let arena = budget(4 * MIB).host().unwrap();
    let [first, middle] = [2 * MIB, MIB].map(|bytes| allocate(&arena, bytes).unwrap());
    let hold = arena.hold();
    let address = hold.address(&middle);
    drop(first);
    allocate(&arena, MIB).unwrap();
    arena.trim().unwrap();
    assert_eq!(out_of_memory(allocate(&arena, 3 * MIB)).cause, Cause::Pins);
    assert_eq!(arena.hold().address(&middle), address);
    drop(hold);
    allocate(&arena, 3 * MIB).unwrap();
}

#[test]
fn a_hold_gives_the_true_address_of_another_arenas_block() {
    let [ours, theirs] = [(); 2].map(|()| budget(MIB).host().unwrap());
    let block = allocate(&theirs, 1).unwrap();
    assert_eq!(ours.hold().address(&block), theirs.hold().address(&block));
}

#[test]
fn a_lower_budget_gives_memory_back_or_changes_nothing() {
    let arena = budget(64 * MIB).host().unwrap();
    let spacer = allocate(&arena, 40 * MIB).unwrap();
    let kept = Filled::new(&arena, 3 * MIB, 0).unwrap();
    drop(spacer);
    let error = arena.set_budget(Some(ByteSize(2 * MIB))).unwrap_err();
    let message = "cannot set the budget of host to 2.0 MiB: its live blocks hold 3.0 MiB";
    assert_eq!((error.to_string().as_str(), arena.available()), (message, 61 * MIB));
    arena.set_budget(Some(ByteSize(3 * MIB))).unwrap();
    assert_eq!(arena.stats().reserved, 4 * MIB);
    arena.set_budget(None).unwrap();
    Filled::new(&arena, 70 * MIB, 1).unwrap().check();
    kept.check();
}

#[test]
fn an_injected_failure_strikes_once_at_the_request_named() {
    let arena = budget(MIB).dry_run().unwrap();
    for after in 0..4 {
        arena.fail_allocation(Some(after));
        let failed: Vec<_> = (0..6).filter(|_| allocate(&arena, 1).is_err()).collect();
        assert_eq!(failed, [after]);
    }
    arena.fail_allocation(Some(0));
    assert_eq!(out_of_memory(allocate(&arena, 0)).cause, Cause::Injected);
    arena.fail_allocation(Some(0));
    arena.fail_allocation(None);
    allocate(&arena, 1).unwrap();
}

#[test]
fn threads_share_a_full_arena_without_a_failure() {
    const THREADS: usize = 8;
    let arena = budget(PAGE).host().unwrap();
    let start = Barrier::new(THREADS);
    let work = |thread: usize| {
        let (mut random, share) = (random(thread as u64 + 1), PAGE / THREADS);
        let mut kept = Filled::new(&arena, 0, 0).unwrap();
        start.wait();
        for _ in 0..500 {
            // The two blocks fill this thread's share, so the threads together fill the arena.
            let other = Filled::new(&arena, share - kept.block.len(), random()).unwrap();
            kept.check();
            drop(kept);
            other.check();
            drop(other);
            kept = Filled::new(&arena, random() % (share / 256) * 256, random()).unwrap();
        }
        kept
    };
    let kept = thread::scope(|scope| {
        let threads: [_; THREADS] = std::array::from_fn(|thread| scope.spawn(move || work(thread)));
        threads.map(|thread| thread.join().unwrap())
    });
    kept.iter().for_each(Filled::check);
    drop(kept);
    assert_eq!(arena.stats().live, 0);
}

#[test]
fn blocks_outlive_their_arena_and_drop_on_any_thread() {
    let filled = Filled::new(&budget(MIB).host().unwrap(), 1000, 0).unwrap();
    thread::spawn(move || filled.check()).join().unwrap();
}

#[test]
fn access_past_the_end_of_a_block_is_refused() {
    let arena = budget(MIB).host().unwrap();
    let block = arena.allocate(10, Tag::here(Purpose::Data)).unwrap();
    for offset in [7, 11, usize::MAX] {
        assert!(matches!(block.write(offset, &[0; 4]), Err(Error::OutOfBounds { .. })));
        assert!(matches!(block.read(offset, &mut [0; 4]), Err(Error::OutOfBounds { .. })));
    }
}

#[test]
fn hundreds_of_host_arenas_open_side_by_side() {
    let open = |seed| Filled::new(&Arena::builder().host().unwrap(), 100, seed).unwrap();
    (0..300).map(open).collect::<Vec<_>>().iter().for_each(Filled::check);
}

#[test]
fn a_slightly_larger_block_takes_a_large_ones_place_with_no_move() {
    let arena = Arena::builder().dry_run().unwrap();
    let allocate = |bytes| arena.allocate(bytes, Tag::here(Purpose::Other)).unwrap();
    let mut chain: Vec<_> = (0..6).map(|_| allocate(200 << 20)).collect();
    for block in &mut chain[1..5] {
        *block = allocate(0);
        *block = allocate((200 << 20) + 4096);
    }
    assert_eq!(arena.stats().moved_bytes, 0);
}

#[test]
fn a_block_moves_to_a_distant_hole_rather_than_all_between_slide() {
    check_evacuation(|builder| builder.host().unwrap());
    check_evacuation(|builder| builder.guard_bytes(true).host().unwrap());
}

#[test]
fn packing_closes_the_holes_and_keeps_the_pages() {
    let arena = budget(8 * MIB).host().unwrap();
    let [first, second] = [(); 2].map(|()| allocate(&arena, 3 * MIB).unwrap());
    let (start, reserved) = (first.pin().address(), arena.stats().reserved);
    drop(first);
    arena.pack().unwrap();
    assert_eq!((second.pin().address(), arena.stats().reserved), (start, reserved));
}
