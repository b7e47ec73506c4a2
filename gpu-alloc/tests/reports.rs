//! What an arena says about itself, and its debug mode.

mod common;

use common::*;
use gpu_alloc::{Arena, Block, Error, Event, Overrun, Purpose, Tag};

#[test]
fn the_error_names_the_request_the_budget_and_the_holders() {
    let arena = budget(8110 * MIB).name("cuda:0").dry_run().unwrap();
    let weights = Tag::here(Purpose::Parameters).with_label("Linear::new");
    let outputs = Tag::here(Purpose::Activations);
    let _output = arena.allocate(4_000_000, outputs).unwrap();
    let sizes = [400_000_000, 40_000].repeat(21);
    let _layers: Vec<_> = sizes.iter().map(|&n| arena.allocate(n, weights).unwrap()).collect();

    let mut error = out_of_memory(arena.allocate(400_000_000, weights));
    error.note = Some("nothing left to recompute".into());
    let [w, o] = [weights, outputs].map(|tag| format!("{}:{}", file!(), tag.site.line()));
    let expected = [
        format!("out of memory on cuda:0: asked for 381.5 MiB at {w} (Linear::new)"),
        "  budget 7.92 GiB, live 7.83 GiB, nothing left to recompute".into(),
        format!("    7.82 GiB  parameters   42 blocks  {w}"),
        format!("     3.8 MiB  activations   1 block   {o}"),
    ];
    assert_eq!(Error::OutOfMemory(error.into()).to_string(), expected.join("\n"));
}

#[test]
fn a_long_list_of_holders_ends_in_a_sum() {
    let arena = budget(10 * KIB).dry_run().unwrap();
    let tag = |at: usize| Tag::here(Purpose::Data).with_label(&"0123456789"[at..]);
    let _blocks: Vec<_> = (0..10).map(|at| arena.allocate(KIB, tag(at)).unwrap()).collect();
    let message = out_of_memory(allocate(&arena, 1)).to_string();
    assert!(message.ends_with("\n     2.0 KiB  in 2 more"), "{message}");
}

#[test]
fn holders_follow_retagging_and_freeing() {
    let arena = Arena::builder().dry_run().unwrap();
    let (data, gradients) = (Tag::here(Purpose::Data), Tag::here(Purpose::Gradients));
    let [a, _b, c] = [1000, 1, 1].map(|bytes| arena.allocate(bytes, data).unwrap());
    let listed =
        || arena.holders().iter().map(|h| (h.tag(), h.bytes, h.blocks)).collect::<Vec<_>>();
    assert_eq!(listed(), [(data, 1536, 3)]);
    a.retag(gradients);
    drop(c);
    assert_eq!((a.tag(), listed()), (gradients, vec![(gradients, 1024, 1), (data, 256, 1)]));
}

#[test]
fn peaks_start_again_from_the_present() {
    let arena = Arena::builder().dry_run().unwrap();
    let _kept = allocate(&arena, 1).unwrap();
    drop(allocate(&arena, 100 * MIB).unwrap());
    arena.trim().unwrap();
    let stats = arena.stats();
    assert_eq!((stats.peak_live, stats.peak_reserved), (100 * MIB + 256, 128 * MIB));
    assert_eq!((stats.allocations, stats.allocated_bytes), (2, 100 * MIB as u64 + 256));
    arena.reset_peak();
    assert_eq!((arena.stats().peak_live, arena.stats().peak_reserved), (256, PAGE));
}

#[test]
fn the_log_keeps_the_latest_events() {
    let arena = budget(PAGE).event_log(5).dry_run().unwrap();
    let tag = Tag::here(Purpose::Other);
    let [first, _second] = [MIB, 1].map(|bytes| arena.allocate(bytes, tag).unwrap());
    drop(first);
    let _third = arena.allocate(MIB + 1, tag).unwrap();
    arena.allocate(MIB, tag).unwrap_err();
    let expected = [
        Event::Allocated { offset: MIB, bytes: 1, tag },
        Event::Freed { offset: 0, bytes: MIB, tag },
        Event::Moved { from: MIB, to: 0, bytes: 256 },
        Event::Allocated { offset: 256, bytes: MIB + 1, tag },
        Event::Refused { bytes: MIB, tag },
    ];
    assert_eq!(arena.events(), expected);
}

#[test]
fn a_dry_run_reads_zeros_and_has_sound_guards() {
    let arena = Arena::builder().guard_bytes(true).dry_run().unwrap();
    let (block, mut bytes) = (allocate(&arena, 4).unwrap(), [1; 4]);
    block.write(0, &bytes).and(block.read(0, &mut bytes)).unwrap();
    assert_eq!(bytes, [0; 4]);
    arena.check_guards().unwrap();
}

/// Writes poison at `offset` from a block's start, as a faulty kernel would.
fn scribble(block: &Block, offset: isize) {
    let pin = block.pin();
    // SAFETY: the byte lies in the block's guards, which are the arena's host memory.
    unsafe { (pin.address() as *mut u8).offset(offset).write(0xFF) };
}

fn overruns(arena: &Arena) -> Vec<Overrun> {
    match arena.check_guards() {
        Err(Error::GuardsOverwritten { overruns, .. }) => overruns,
        other => panic!("expected overruns, got {other:?}"),
    }
}

#[test]
fn one_byte_outside_a_block_is_caught_live_or_freed() {
    for (len, offset) in [(10, 10), (10, -1), (10, -256), (10, 511), (256, 256), (0, 0)] {
        let arena = budget(MIB).guard_bytes(true).host().unwrap();
        let (filled, _neighbour) = (Filled::new(&arena, len, 0).unwrap(), allocate(&arena, 1));
        arena.check_guards().unwrap();
        let tag = filled.block.tag();
        scribble(&filled.block, offset);
        let found =
            || overruns(&arena).iter().map(|o| (o.tag, o.offset, o.freed)).collect::<Vec<_>>();
        assert_eq!(found(), [(tag, offset, false)]);
        drop(filled);
        assert_eq!(found(), [(tag, offset, true)]);
        assert!(arena.check_guards().unwrap_err().to_string().ends_with(&tag.to_string()));
    }
}

#[test]
fn fresh_freed_and_vacated_bytes_read_as_nan() {
    let arena = budget(4 * MIB).guard_bytes(true).host().unwrap();
    // SAFETY: every address below is aligned, and in the first page, which stays mapped.
    let peek = |address: u64| unsafe { (address as *const f32).read() };
    let blocks = [KIB, 4].map(|bytes| allocate(&arena, bytes).unwrap());
    let [first, second] = blocks.each_ref().map(|block| block.pin().address());
    assert!(peek(first).is_nan());
    blocks.iter().for_each(|block| block.write(0, &1f32.to_ne_bytes()).unwrap());
    let [freed, moved] = blocks;
    drop(freed);
    assert!(peek(first).is_nan());

    drop(allocate(&arena, 3 * MIB).unwrap());
    let last = allocate(&arena, PAGE - 2 * KIB).unwrap();
    arena.trim().unwrap();
    assert_eq!(moved.pin().address(), first);
    drop(last);
    assert!(peek(first) == 1.0 && peek(second).is_nan());
}

#[test]
fn guards_take_nothing_from_the_budget() {
    let arena = budget(PAGE).guard_bytes(true).host().unwrap();
    let blocks: Vec<_> = std::iter::from_fn(|| allocate(&arena, 256).ok()).collect();
    assert_eq!((blocks.len(), arena.stats().live), (PAGE / 256, PAGE));
}

#[test]
fn checking_guards_that_are_off_is_an_error() {
    assert!(matches!(budget(1).host().unwrap().check_guards(), Err(Error::NoGuards { .. })));
}

#[test]
fn a_log_that_starts_late_tells_the_whole_state() {
    let arena = Arena::builder().dry_run().unwrap();
    let (from, to) = (Tag::here(Purpose::Data), Tag::here(Purpose::Gradients));
    let block = arena.allocate(5, from).unwrap();
    arena.restart_event_log(16);
    block.retag(to);
    block.evict();
    let expected = [
        Event::BudgetSet { budget: None },
        Event::Allocated { offset: 0, bytes: 5, tag: from },
        Event::Retagged { bytes: 5, from, to },
        Event::Evicted { bytes: 5, tag: to },
        Event::Freed { offset: 0, bytes: 5, tag: to },
    ];
    assert_eq!(arena.take_events(), expected);
    assert_eq!(arena.take_events(), []);
}
