//! Parallel loops.
//!
//! The pieces that a loop is cut into change with the number of threads, so an item's result must
//! not depend on the piece that it falls in. Costs are in rough elements touched by a simple
//! vectorised operation, and only decide how many threads are worth waking.

use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::error::{Result, ensure};

const MAX_THREADS: usize = 4096;
/// The work that repays waking one more thread.
const COST_PER_THREAD: usize = 1 << 17;
/// Several pieces each, so that a thread that starts late holds nobody up.
const PIECES_PER_THREAD: usize = 4;
/// How long the caller polls for its helpers before it sleeps, which is slow to wake from.
const POLL: Duration = Duration::from_micros(200);

pub(super) struct Workers {
    threads: usize,
    /// Every thread but the caller's. `None` if the system refused to start them.
    helpers: OnceLock<Option<ThreadPool>>,
}

impl Workers {
    pub fn new(threads: Option<usize>) -> Result<Self> {
        let threads = threads.unwrap_or_else(|| {
            let asked = std::env::var("RAYON_NUM_THREADS").ok().and_then(|text| text.parse().ok());
            let threads = asked.or_else(|| std::thread::available_parallelism().ok());
            threads.map_or(1, |threads| threads.get().min(MAX_THREADS))
        });
        ensure!(
            (1..=MAX_THREADS).contains(&threads),
            "Device::cpu",
            "the number of threads must be from 1 to {MAX_THREADS}, not {threads}"
        );
        Ok(Self { threads, helpers: OnceLock::new() })
    }

    pub fn threads(&self) -> usize {
        self.threads
    }

    /// Calls `work` on ranges that together cover `0..len` once. `cost` is that of one item.
    pub fn ranges(&self, len: usize, cost: usize, work: impl Fn(Range<usize>) + Sync) {
        let Some((pool, threads)) = self.team(len, cost) else { return work(0..len) };
        let piece = len.div_ceil(threads * PIECES_PER_THREAD);
        let pieces = (0..len).step_by(piece).map(|start| start..len.min(start + piece));
        share(pool, threads, pieces, work);
    }

    /// Calls `work` on each row of `output`, with its index. `cost` is that of one row.
    pub fn rows<T: Send>(
        &self,
        output: &mut [T],
        width: usize,
        cost: usize,
        work: impl Fn(usize, &mut [T]) + Sync,
    ) {
        let len = output.len() / width;
        let each = |(first, rows): (usize, &mut [T])| {
            (first..).zip(rows.chunks_mut(width)).for_each(|(index, row)| work(index, row));
        };
        let Some((pool, threads)) = self.team(len, cost) else { return each((0, output)) };
        let piece = len.div_ceil(threads * PIECES_PER_THREAD);
        share(pool, threads, (0..len).step_by(piece).zip(output.chunks_mut(piece * width)), each);
    }

    /// The pool and how many threads to use, unless the caller should work alone.
    fn team(&self, len: usize, cost: usize) -> Option<(&ThreadPool, usize)> {
        let threads = self.threads.min(len).min(len.saturating_mul(cost) / COST_PER_THREAD);
        // A rayon worker that waits runs other jobs, and one of them may want the device's lock,
        // which this thread holds.
        if threads < 2 || rayon::current_thread_index().is_some() {
            return None;
        }
        let start = || {
            let builder = ThreadPoolBuilder::new().num_threads(self.threads - 1);
            builder.thread_name(|index| format!("gpu-tensor-{index}")).build().ok()
        };
        Some((self.helpers.get_or_init(start).as_ref()?, threads))
    }
}

/// Has the caller and its helpers take pieces until none is left.
fn share<P>(
    pool: &ThreadPool,
    threads: usize,
    pieces: impl Iterator<Item = P> + Send,
    work: impl Fn(P) + Sync,
) {
    let pieces = Mutex::new(pieces);
    let next = || pieces.lock().next();
    run_on(pool, threads, &|| std::iter::from_fn(next).for_each(&work));
}

fn run_on(pool: &ThreadPool, threads: usize, work: &(dyn Fn() + Sync)) {
    let busy = AtomicUsize::new(threads - 1);
    pool.in_place_scope(|scope| {
        for _ in 1..threads {
            scope.spawn(|_| {
                work();
                busy.fetch_sub(1, Ordering::Relaxed);
            });
        }
        work();
        let finished = Instant::now();
        while busy.load(Ordering::Relaxed) > 0 && finished.elapsed() < POLL {
            std::thread::yield_now();
        }
    });
}
