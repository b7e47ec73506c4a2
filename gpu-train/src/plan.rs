//! Answers about a program's memory, from dry runs of it.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;

use gpu_alloc::ALIGNMENT;
use gpu_tensor::{ByteSize, Device, DeviceBuilder, Event, Purpose};

use crate::error::{Error, Result};

/// Searches end when they are within one part in this many.
const TOLERANCE: usize = 50;
/// Near the smallest budget the work of recomputing is steep, and uneven from one budget to the
/// next. So a plan uses only this share of the device's limit on it.
const RECOMPUTE_SHARE: f64 = 0.5;
/// A budget a tensor or two under the floor can work by luck. So this many above the answer, each
/// a tolerance apart, must work too.
const CONFIRMATIONS: usize = 12;
/// A host budget that no program reaches.
const AMPLE_HOST: ByteSize = ByteSize(1 << 44);

/// Dry-runs a program, with no GPU, to learn what memory it needs.
///
/// The program is given a device and a batch size, which it is free to ignore. It should build its
/// model, take three steps or more, and pass on any error. Answers are exact within the limits of
/// [`Device::dry_run`], and hold for a run of any length if the steps are [steady](Fit::steady).
///
/// ```
/// use gpu_nn::{Linear, Module, Sgd};
/// use gpu_tensor::{ByteSize, DType, Device, Tensor};
///
/// let planner = gpu_train::Planner::new(Device::cuda(0), 4096, |device, batch| {
///     let layer = Linear::new(1024, 1024, device)?;
///     let mut sgd = Sgd::new(layer.parameters(), 0.1)?;
///     for _step in 0..3 {
///         let mut x = Tensor::randn(&[batch, 1024], DType::F32, device)?;
///         for _ in 0..20 {
///             x = layer.forward(&x)?.tanh()?;
///         }
///         sgd.step(x.mean(..)?.backward()?)?;
///     }
///     Ok(())
/// });
/// let smallest = planner.smallest_budget()?;
/// assert!(smallest.steady && smallest.budget.0 < planner.peak()?.bytes.0 / 2);
/// assert!(planner.largest_batch(ByteSize(1 << 30), 1 << 20)?.unwrap() > 4096);
/// # Ok::<(), gpu_train::Error>(())
/// ```
pub struct Planner<'a> {
    device: DeviceBuilder,
    batch: usize,
    program: Box<Program<'a>>,
}

type Program<'a> = dyn Fn(&Device, usize) -> Result<()> + 'a;

/// The most that a program holds when it has no budget.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Peak {
    /// The live bytes at that moment.
    pub bytes: ByteSize,
    /// Their shares, largest first.
    pub by_purpose: Vec<(Purpose, ByteSize)>,
}

/// A dry run that stayed within a budget.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Fit {
    /// The budget.
    pub budget: ByteSize,
    /// The most that was live.
    pub peak: ByteSize,
    /// The [host budget](DeviceBuilder::host_budget), which is 0 if there was none.
    pub host_budget: ByteSize,
    /// The most that was live within that.
    pub host_peak: ByteSize,
    /// The modelled cost of recomputing, as a share of the program's own work.
    pub extra_compute: f64,
    /// How many times as long a step takes as with no budget, by the model: recomputing, moves and
    /// the link. It holds where the card is the limit, and not where the processor is.
    pub slowdown: f64,
    /// Whether the last step did exactly what an earlier one did, so that any number more will fit
    /// too. If not, the program takes too few steps, or they differ, or its memory grows.
    pub steady: bool,
}

/// What to change after running out of memory. Displaying it gives a sentence.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Advice {
    /// A near-smallest budget for the batch as it is.
    pub smallest: Fit,
    /// A near-largest batch for the memory as it is, if there is one.
    pub batch: Option<usize>,
    /// A host budget with which the batch fits the memory as it is, if there is one.
    pub host_budget: Option<ByteSize>,
    /// With that. A whole [`Fit`] would make every [`Error`](crate::Error) too large for clippy.
    host_slowdown: f64,
}

impl<'a> Planner<'a> {
    /// What to allow on a card for all that lies outside a budget. On an H100 the context takes
    /// 526 MiB and the graphs up to 48 MiB; the rest is for the libraries and their kernels.
    pub const CARD_OVERHEAD: ByteSize = ByteSize(1 << 30);

    /// Plans for `device` with its settings, but never opens it: see [`DeviceBuilder::dry`].
    pub fn new(
        device: DeviceBuilder,
        batch: usize,
        program: impl Fn(&Device, usize) -> Result<()> + 'a,
    ) -> Self {
        Self { device: device.dry(), batch, program: Box::new(program) }
    }

    /// The peak with no budget, and none on the host.
    pub fn peak(&self) -> Result<Peak> {
        let device = self.device.clone().host_budget(ByteSize(0)).open()?;
        device.log_events(true);
        (self.program)(&device, self.batch)?;
        let bytes = ByteSize(device.memory().peak_live);
        let shares = shares_on_reaching(bytes.0, device.take_events()).into_iter();
        let mut by_purpose: Vec<_> =
            shares.filter(|share| share.1 > 0).map(|(one, bytes)| (one, ByteSize(bytes))).collect();
        by_purpose.sort_by_key(|&(_, bytes)| Reverse(bytes));
        Ok(Peak { bytes, by_purpose })
    }

    /// How the program runs within `budget`, or `None` if it runs out of memory.
    pub fn fit(&self, budget: ByteSize) -> Result<Option<Fit>> {
        self.fit_batch(budget, self.batch)
    }

    /// How it runs within `budget` and a host budget that holds all that is best kept there, which
    /// prints exactly. It is `None` if no host budget is enough.
    pub fn fit_with_host(&self, budget: ByteSize) -> Result<Option<Fit>> {
        let within =
            |host| self.try_run(self.device.clone().budget(budget).host_budget(host), self.batch);
        let Some(ample) = within(AMPLE_HOST)? else { return Ok(None) };
        let mut bytes = ample.host_peak.0;
        // A host that is nearly full changes the choices.
        while bytes < AMPLE_HOST.0 {
            bytes = printable_above(bytes + bytes / TOLERANCE);
            if let Some(fit) = within(ByteSize(bytes))? {
                return Ok(Some(fit));
            }
        }
        Ok(Some(ample))
    }

    /// A budget a little above the smallest that works, which it has tried, with some larger ones.
    /// It leaves half of [`DeviceBuilder::max_recompute`] unused, and prints exactly.
    pub fn smallest_budget(&self) -> Result<Fit> {
        let peak = self.run(self.device.clone(), self.batch)?.peak.0;
        let limit = RECOMPUTE_SHARE * self.device.clone().open()?.max_recompute();
        let sparing = |bytes| self.device.clone().max_recompute(limit).budget(ByteSize(bytes));
        let mut bytes =
            bisect(peak, 0, |bytes| Ok(self.try_run(sparing(bytes), self.batch)?.is_some()))?;
        let mut fits = Vec::new();
        loop {
            let next = bytes + bytes / TOLERANCE;
            bytes = printable_above(if bytes < peak { next.min(peak) } else { next });
            match self.fit(ByteSize(bytes))? {
                Some(fit) => fits.push(fit),
                None if bytes / 2 < peak => fits.clear(),
                None => return Err(Error::Usage("the program's memory varies by run".into())),
            }
            if fits.len() > CONFIRMATIONS || bytes >= peak && !fits.is_empty() {
                return Ok(fits[0]);
            }
        }
    }

    /// A batch size that fits `budget`, within 2% of the largest and no more than `most`, or `None`
    /// if not even 1 does. It may rely on recomputation.
    pub fn largest_batch(&self, budget: ByteSize, most: usize) -> Result<Option<usize>> {
        let fits = |batch| Ok(self.fit_batch(budget, batch)?.is_some());
        let (mut good, mut next) = (0, self.batch.min(most).max(1));
        while good < most && fits(next)? {
            (good, next) = (next, next.saturating_mul(4).min(most));
        }
        Ok(Some(bisect(good, next, fits)?).filter(|&batch| batch > 0))
    }

    /// A budget, a smaller batch and a host budget, each of which gets past running out of memory at `limit`.
    pub fn advice(&self, limit: ByteSize) -> Result<Advice> {
        let batch = self.largest_batch(limit, self.batch.saturating_sub(1))?;
        let (smallest, spilling) = (self.smallest_budget()?, self.fit_with_host(limit)?);
        let host_slowdown = spilling.map_or(1.0, |fit| fit.slowdown);
        Ok(Advice {
            smallest,
            batch,
            host_budget: spilling.map(|fit| fit.host_budget),
            host_slowdown,
        })
    }

    fn fit_batch(&self, budget: ByteSize, batch: usize) -> Result<Option<Fit>> {
        self.try_run(self.device.clone().budget(budget), batch)
    }

    fn try_run(&self, device: DeviceBuilder, batch: usize) -> Result<Option<Fit>> {
        match self.run(device, batch) {
            Err(error) if error.is_out_of_memory() => Ok(None),
            other => other.map(Some),
        }
    }

    fn run(&self, device: DeviceBuilder, batch: usize) -> Result<Fit> {
        let device = device.open()?;
        (self.program)(&device, batch)?;
        let activity = device.activity();
        if activity.steady_slowdown.is_none() && activity.evictions > 0 {
            // A device keeps checkpoints once it has had to evict, so later steps choose otherwise.
            (self.program)(&device, batch)?;
        }
        let (memory, own) = (device.memory(), activity.modelled_seconds.max(1e-12));
        let overall = 1.0
            + (activity.recomputed_seconds + activity.moved_seconds + activity.link_seconds) / own;
        let host = memory.host.unwrap_or_default();
        Ok(Fit {
            budget: ByteSize(memory.budget.unwrap_or(memory.limit)),
            peak: ByteSize(memory.peak_live),
            host_budget: ByteSize(host.budget),
            host_peak: ByteSize(host.peak_live),
            extra_compute: activity.recomputed_seconds / own,
            slowdown: activity.steady_slowdown.unwrap_or(overall),
            steady: activity.steady_slowdown.is_some(),
        })
    }
}

impl fmt::Display for Advice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Fit { budget, slowdown, steady, .. } = self.smallest;
        let steps = if steady { "" } else { " the steps that were tried" };
        write!(f, "a budget of {budget} fits{steps}, and takes {slowdown:.2} times as long")?;
        match self.batch {
            Some(batch) => write!(f, "; so does a batch of {batch} in the memory that there is"),
            None => write!(f, "; no smaller batch fits in the memory that there is"),
        }?;
        let slowdown = self.host_slowdown;
        self.host_budget.map_or(Ok(()), |host_budget| {
            write!(f, "; with a host budget of {host_budget} it fits as it is, and takes {slowdown:.2} times as long")
        })
    }
}

/// The live bytes by purpose, when they first come to `peak`.
fn shares_on_reaching(peak: usize, events: Vec<Event>) -> BTreeMap<Purpose, usize> {
    let mut shares = BTreeMap::<_, usize>::new();
    for event in events {
        let (bytes, from, to) = match event {
            Event::Allocated { bytes, tag, .. } => (bytes, None, Some(tag)),
            Event::Freed { bytes, tag, .. } => (bytes, Some(tag), None),
            Event::Retagged { bytes, from, to } => (bytes, Some(from), Some(to)),
            _ => continue,
        };
        let bytes = bytes.next_multiple_of(ALIGNMENT);
        if let Some(share) = from.and_then(|tag| shares.get_mut(&tag.purpose)) {
            *share = share.saturating_sub(bytes);
        }
        if let Some(tag) = to {
            *shares.entry(tag.purpose).or_default() += bytes;
        }
        if shares.values().sum::<usize>() >= peak {
            break;
        }
    }
    shares
}

/// Narrows the gap between a value that works and one that does not, and returns the one that does.
fn bisect(mut good: usize, mut bad: usize, works: impl Fn(usize) -> Result<bool>) -> Result<usize> {
    while good.abs_diff(bad) > (good / TOLERANCE).max(1) {
        let middle = good.midpoint(bad);
        *if works(middle)? { &mut good } else { &mut bad } = middle;
    }
    Ok(good)
}

/// The next size above `bytes` that its printed form parses back to.
fn printable_above(bytes: usize) -> usize {
    let larger =
        (0..1000).map(|nudge| ByteSize(bytes.saturating_add(nudge * (bytes / 1000).max(1))));
    let mut rounded = larger.filter_map(|size| size.to_string().parse::<ByteSize>().ok());
    rounded.find(|size| size.0 > bytes).map_or(bytes, |size| size.0)
}
