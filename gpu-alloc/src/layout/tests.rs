//! The layout against brute force.

use super::*;
use crate::ALIGNMENT;
use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

/// A span's size and the gap before it, in units of the alignment, and whether it is pinned.
type Plan = (usize, usize, bool);

fn build(plan: &[Plan]) -> (Layout, Vec<Id>) {
    let mut layout = Layout::new();
    let (mut ids, mut spacers) = (Vec::new(), Vec::new());
    for &(size, gap, pinned) in plan {
        spacers.push(layout.insert(layout.last(), gap * ALIGNMENT));
        let id = layout.insert(layout.last(), size * ALIGNMENT);
        if pinned {
            layout.pin(id);
        }
        ids.push(id);
    }
    spacers.into_iter().for_each(|id| layout.remove(id));
    (layout, ids)
}

/// The fewest units moved to open `size` units, with `top` units free after the last span.
fn least_cost(plan: &[Plan], top: usize, size: usize) -> Option<usize> {
    let from = |first: usize| {
        let (mut room, mut cost) = (0, 0);
        for &(span, gap, pinned) in plan[first..].iter().chain([&(0, top, true)]) {
            room += gap;
            if room >= size || pinned {
                break;
            }
            cost += span;
        }
        (room >= size).then_some(cost)
    };
    (0..=plan.len()).filter_map(from).min()
}

/// Opens `size` units, checks the result, and returns the units moved.
fn open(plan: &[Plan], top: usize, size: usize) -> Option<usize> {
    let (mut layout, ids) = build(plan);
    let (size, ceiling) = (size * ALIGNMENT, layout.end() + top * ALIGNMENT);
    let before: Vec<Span> = ids.iter().map(|&id| layout[id]).collect();
    let run = layout.cheapest_run(size, ceiling)?;
    let mut moves = Vec::new();
    let Ok(()) = layout.slide(run, |step| {
        moves.push(step);
        Ok::<_, std::convert::Infallible>(())
    });

    assert!(moves.is_sorted_by(|a, b| a.from + a.bytes < b.from), "adjacent moves are one move");
    for (&id, old) in ids.iter().zip(before) {
        let step = moves.iter().find(|m| (m.from..m.from + m.bytes).contains(&old.offset));
        assert_eq!(layout[id].offset, old.offset - step.map_or(0, |m| m.from - m.to));
        assert!(!layout.is_pinned(id) || step.is_none());
    }
    let new = layout.insert(run.last, size);
    let sizes = plan.iter().map(|&(units, ..)| units * ALIGNMENT).chain([size]);
    for (id, size) in ids.into_iter().chain([new]).zip(sizes) {
        assert_eq!(layout.size(id), size);
        let gap = layout[id].gap;
        assert_eq!(layout.holes_in(class_of(gap)).any(|hole| hole == id), gap > 0);
    }
    assert_eq!(layout.end_of(ORIGIN), 0);
    assert!(layout.end() <= ceiling);
    Some(moves.iter().map(|step| step.bytes / ALIGNMENT).sum())
}

/// Large enough for spans to be evacuated.
const LARGE_UNIT: usize = 1024;

/// Opens `size` units in the cheapest way, on a model of the memory. Returns whether any span left.
fn open_by_any_means(plan: &[Plan], top: usize, size: usize) -> bool {
    let large =
        plan.iter().map(|&(size, gap, pinned)| (size * LARGE_UNIT, gap * LARGE_UNIT, pinned));
    let ((mut layout, ids), unit) = (build(&large.collect::<Vec<_>>()), LARGE_UNIT * ALIGNMENT);
    let (size, ceiling) = (size * unit, layout.end() + top * unit);
    let backed = layout.end() + top / 2 * unit;
    let Some(slide) = layout.cheapest_run(size, ceiling) else { return false };
    let Some(evacuation) = layout.cheaper_evacuation(slide, size, ceiling, backed) else {
        return false;
    };

    let cells = |layout: &Layout, id: Id| layout[id].offset / unit..layout.end_of(id) / unit;
    let before: Vec<_> = ids.iter().map(|&id| cells(&layout, id)).collect();
    let mut memory: Vec<usize> = (0..backed / unit).collect();
    let mut copy = |Move { from, to, bytes }| {
        assert!(to < from || to >= from + bytes, "only a move down may overlap");
        memory.copy_within(from / unit..(from + bytes) / unit, to / unit);
        Ok::<_, std::convert::Infallible>(())
    };
    let Ok(run) = layout.evacuate(evacuation, &mut copy);
    let Ok(()) = layout.slide(run, copy);
    layout.insert(run.last, size);
    assert!(layout.end() <= ceiling);
    for (&id, old) in ids.iter().zip(before) {
        assert!(!layout.is_pinned(id) || cells(&layout, id) == old);
        assert!(memory[cells(&layout, id)].iter().copied().eq(old));
    }
    true
}

#[test]
fn a_span_between_two_holes_goes_to_a_distant_third() {
    let wall = (400, 0, false);
    assert!(open_by_any_means(
        &[wall, (40, 40, false), (400, 40, false), (400, 40, false)],
        0,
        120
    ));
}

fn plans(spans: std::ops::Range<usize>, pinned: f64) -> impl Strategy<Value = Vec<Plan>> {
    let gap = prop_oneof![Just(0), 1..20usize];
    vec((1..50usize, gap, proptest::bool::weighted(pinned)), spans)
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
    })]

    #[test]
    fn among_few_spans_the_cheapest_run_slides(
        plan in plans(0..60, 0.1), top in 0..30usize, size in 1..120usize,
    ) {
        prop_assert_eq!(open(&plan, top, size), least_cost(&plan, top, size));
    }

    #[test]
    fn among_many_spans_a_run_is_found_whenever_one_exists(
        plan in plans(600..700, 0.05), top in 0..30usize, size in 1..600usize,
    ) {
        prop_assert_eq!(open(&plan, top, size).is_some(), least_cost(&plan, top, size).is_some());
    }

    #[test]
    fn an_evacuation_keeps_every_byte_and_every_pin(
        plan in plans(10..80, 0.03), top in 0..30usize, size in 20..120usize,
    ) {
        open_by_any_means(&plan, top, size);
    }

    #[test]
    fn the_hole_chosen_is_within_a_class_of_the_best(
        gaps in vec(1..5000usize, 1..40), size in 1..5000usize,
    ) {
        let (layout, _) = build(&gaps.iter().map(|&gap| (1, gap, false)).collect::<Vec<_>>());
        let chosen = layout.find(size * ALIGNMENT, layout.end()).map(|id| layout[id].gap);
        let best = gaps.iter().filter(|&&gap| gap >= size).min().map(|gap| gap * ALIGNMENT);
        prop_assert_eq!(chosen.map(class_of), best.map(class_of));
        prop_assert!(chosen.is_none_or(|gap| gap >= size * ALIGNMENT));
    }
}
