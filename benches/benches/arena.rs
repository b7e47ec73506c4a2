//! The arena's bookkeeping, which is the same on every backing and so needs no GPU.

mod churn;

use churn::Churn;
use criterion::{BenchmarkId, Criterion};
use gpu_alloc::{Arena, ByteSize, Purpose, Tag};
use std::{hint::black_box, time::Duration};

const TAG: Tag = Tag::here(Purpose::Other);

fn allocate_and_free(criterion: &mut Criterion) {
    for count in [100, 100_000] {
        let arena = Arena::builder().dry_run().unwrap();
        let mut churn = Churn::new(count, |bytes| arena.allocate(bytes, TAG).unwrap());
        criterion.bench_function(&format!("temporary/{count}"), |b| b.iter(|| churn.temporary()));
        criterion.bench_function(&format!("replace/{count}"), |b| b.iter(|| churn.replace_one()));
    }
}

/// As under eviction: blocks are freed only until the request fits, with a margin to spare.
fn full_arena(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("full arena of 60,000 blocks");
    let budget = 1 << 30;
    for (percent, warm_up) in [(0, 70_000), (1, 150_000), (5, 300_000)] {
        let arena = Arena::builder().budget(ByteSize(budget)).dry_run().unwrap();
        let (mut blocks, mut victim) = (Vec::new(), 0);
        let mut churn = Churn::new(0, |bytes| {
            if arena.available() < bytes {
                while arena.available() < bytes + budget / 100 * percent {
                    victim = (victim + 7919) % blocks.len();
                    blocks.swap_remove(victim);
                }
            }
            blocks.push(arena.allocate(bytes, TAG).unwrap());
        });
        (0..warm_up).for_each(|_| churn.temporary());
        let id = BenchmarkId::new("margin in percent", percent);
        group.bench_function(id, |b| b.iter(|| churn.temporary()));
    }
}

fn resolve_operands(criterion: &mut Criterion) {
    let arena = Arena::builder().dry_run().unwrap();
    let blocks = [1, 2, 3].map(|bytes| arena.allocate(bytes, TAG).unwrap());
    criterion.bench_function("hold and three addresses", |b| {
        b.iter(|| {
            let hold = arena.hold();
            black_box(&blocks).each_ref().map(|block| hold.address(block))
        })
    });
}

fn main() {
    let mut criterion = Criterion::default()
        .warm_up_time(Duration::from_millis(300))
        .measurement_time(Duration::from_secs(1))
        .configure_from_args();
    allocate_and_free(&mut criterion);
    full_arena(&mut criterion);
    resolve_operands(&mut criterion);
    criterion.final_summary();
}
