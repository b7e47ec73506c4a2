//! The arena beside the driver, on card 0. It prints two tables of ratios in a few seconds, so it
//! takes its own medians in place of criterion's long sampling.

mod churn;

use churn::Churn;
use cuda_sys::{Context, DevicePtr, Event, Stream};
use gpu_alloc::{Arena, ByteSize, Purpose, Result, Tag};
use std::process::ExitCode;
use std::time::{Duration, Instant};

const TAG: Tag = Tag::here(Purpose::Other);
const MIB: usize = 1 << 20;

fn median(mut sample: impl FnMut() -> Result<f64>) -> Result<f64> {
    let mut samples = (0..9).map(|_| sample()).collect::<Result<Vec<_>>>()?;
    samples.sort_by(f64::total_cmp);
    Ok(samples[samples.len() / 2])
}

fn nanoseconds(mut work: impl FnMut()) -> Result<f64> {
    median(|| {
        let (start, mut calls) = (Instant::now(), 0);
        while start.elapsed() < Duration::from_millis(15) {
            (0..200).for_each(|_| work());
            calls += 200;
        }
        Ok(start.elapsed().as_nanos() as f64 / f64::from(calls))
    })
}

/// The time of a temporary and of a replacement among `count` live blocks.
fn pair_times<B>(count: usize, allocate: impl FnMut(usize) -> B) -> Result<[f64; 2]> {
    let mut churn = Churn::new(count, allocate);
    Ok([nanoseconds(|| churn.temporary())?, nanoseconds(|| churn.replace_one())?])
}

/// Memory from the driver's stream-ordered pool.
struct Pooled<'a>(&'a Stream, DevicePtr);

impl Drop for Pooled<'_> {
    fn drop(&mut self) {
        // SAFETY: the address came from `allocate_async`, and this is its only owner. A fault
        // shows at the next allocation.
        let _ = unsafe { self.0.free_async(self.1) };
    }
}

fn allocation_table(stream: &Stream) -> Result<()> {
    let ours = |count| {
        let arena = Arena::builder().cuda(stream)?;
        pair_times(count, |bytes| arena.allocate(bytes, TAG).expect("4 GiB on the card"))
    };
    let (few, many) = (ours(100)?, ours(100_000)?);
    // SAFETY: nothing uses the memory.
    let pooled = |bytes| Pooled(stream, unsafe { stream.allocate_async(bytes) }.expect("memory"));
    // The driver is timed where it does best, among few blocks.
    let driver = pair_times(100, pooled)?;

    println!(
        "allocate + free, ns   100 live  100,000 live  ratio   cudaMallocAsync, 100 live  ratio"
    );
    for (row, name) in ["temporary", "random replacement"].into_iter().enumerate() {
        let (few, many, driver) = (few[row], many[row], driver[row]);
        let (scaling, share) = (many / few, few / driver);
        println!("{name:20} {few:9.1} {many:13.1} {scaling:6.2} {driver:27.1} {share:6.3}");
    }
    Ok(())
}

/// The rate of reading and writing `bytes` in what `work` queues, in GB/s.
fn rate(stream: &Stream, bytes: usize, work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let (start, end) = (Event::new(stream.context())?, Event::new(stream.context())?);
    start.record(stream)?;
    work()?;
    end.record(stream)?;
    Ok(2.0 * bytes as f64 / f64::from(end.elapsed_ms(&start)?) / 1e6)
}

fn move_table(stream: &Stream, size: usize) -> Result<()> {
    let arena = Arena::builder().cuda(stream)?;
    let (from, to) = (arena.allocate(size, TAG)?.pin(), arena.allocate(size, TAG)?.pin());
    // SAFETY: these are two pinned blocks of that size.
    let copy = || Ok(unsafe { stream.copy(to.address(), from.address(), size) }?);
    let copy_rate = median(|| rate(stream, size, copy))?;
    drop((from, to));
    arena.set_budget(Some(ByteSize(size)))?;

    println!("\nmoves in an arena of {}: a plain copy runs at {copy_rate:.0} GB/s", ByteSize(size));
    println!("       gap   GB/s  ratio");
    for gap in [256, 4 << 10, 33 << 10, MIB, 16 * MIB, size / 4, size / 2] {
        // With 256 bytes free above the block, the request fits only if it slides down by `gap`.
        let bytes = size - gap - 256;
        let move_rate = median(|| {
            let (hole, _block) = (arena.allocate(gap, TAG)?, arena.allocate(bytes, TAG)?);
            drop(hole);
            let before = arena.stats().moved_bytes;
            let rate = rate(stream, bytes, || arena.allocate(gap + 256, TAG).map(drop));
            assert!(rate.is_err() || arena.stats().moved_bytes - before == bytes as u64);
            rate
        })?;
        println!("{:>10} {move_rate:6.0} {:6.2}", ByteSize(gap), move_rate / copy_rate);
    }
    Ok(())
}

fn run() -> Result<()> {
    let stream = Stream::new(&Context::new(0)?)?;
    println!("{}\n", stream.context().name());
    allocation_table(&stream)?;
    [1024 * MIB, 128 * MIB].into_iter().try_for_each(|size| move_table(&stream, size))
}

fn main() -> ExitCode {
    run()
        .inspect_err(|error| eprintln!("error: {error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
