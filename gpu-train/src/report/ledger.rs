//! Folding a device's events into accounts whose size does not depend on how many there were.

use std::collections::HashMap;

use gpu_tensor::{Event, Purpose, Tag};
use serde::Serialize;

use super::growth::Growth;
use super::series::{Merge, Series};

/// From the bottom of the stack to the top, the steadiest first.
pub const PURPOSES: [Purpose; 7] = [
    Purpose::Parameters,
    Purpose::OptimizerState,
    Purpose::Data,
    Purpose::Activations,
    Purpose::Gradients,
    Purpose::Workspace,
    Purpose::Other,
];

/// A stretch of events: its fullest moment, and its totals.
#[derive(Clone, Copy, Debug, Default, Serialize)]
struct Moment {
    step: usize,
    live: usize,
    stack: [usize; PURPOSES.len()],
    budget: Option<usize>,
    evicted: f64,
    moved: f64,
}

impl Merge for Moment {
    fn merge(self, later: Self) -> Self {
        let fullest = if later.live >= self.live { later } else { self };
        Self { evicted: self.evicted + later.evicted, moved: self.moved + later.moved, ..fullest }
    }
}

/// A stretch of steps: how the last one ended, and the sum of their finite losses.
#[derive(Clone, Copy, Debug, Serialize)]
struct StepEnd {
    step: usize,
    live: usize,
    loss: f64,
    losses: usize,
}

impl Merge for StepEnd {
    fn merge(self, later: Self) -> Self {
        Self { loss: self.loss + later.loss, losses: self.losses + later.losses, ..later }
    }
}

#[derive(Clone, Copy, Debug, Default, Serialize)]
struct Amount {
    bytes: usize,
    count: usize,
}

impl Amount {
    fn add(&mut self, bytes: usize) {
        *self = Self { bytes: self.bytes.saturating_add(bytes), count: self.count + 1 };
    }
}

/// The account of one tag.
#[derive(Debug, Default, Serialize)]
struct Site {
    file: &'static str,
    line: u32,
    label: &'static str,
    /// Its place in [`PURPOSES`].
    purpose: usize,
    #[serde(skip)]
    held: Amount,
    #[serde(skip)]
    has_changed: bool,
    at_peak: Amount,
    evicted: Amount,
    growth: Growth,
}

/// All that the page shows. It serialises as the page's data.
#[derive(Debug, Default, Serialize)]
pub struct Ledger {
    sites: Vec<Site>,
    #[serde(skip)]
    site_of: HashMap<Tag, usize>,
    /// The sites whose `at_peak` is not what they hold, so that a new peak costs no more than the
    /// events that led to it.
    #[serde(skip)]
    changed: Vec<usize>,
    now: Moment,
    /// The last of the fullest moments, since a late step is more typical than the first.
    peak: Moment,
    run: Series<Moment>,
    #[serde(skip)]
    this_step: Series<Moment>,
    peak_step: Series<Moment>,
    step_ends: Series<StepEnd>,
    steps: usize,
    events: usize,
    moved: Amount,
    /// Of the recipes in host memory, which a leak of graphs grows even when a budget evicts it.
    recipes: Growth,
    /// The site and the size of a request that failed since the last whole step.
    refused: Option<(usize, usize)>,
}

impl Ledger {
    /// `opening` tells what is live already, and takes up no time in the charts.
    pub fn new(opening: Vec<Event>, first_step: usize) -> Self {
        let mut ledger = Self::default();
        ledger.now.step = first_step;
        ledger.take(opening);
        (ledger.run, ledger.this_step, ledger.events) = Default::default();
        ledger.plot(ledger.now);
        ledger
    }

    pub fn take(&mut self, events: Vec<Event>) {
        self.events += events.len();
        events.into_iter().for_each(|event| self.apply(event));
    }

    fn apply(&mut self, event: Event) {
        let (mut evicted, mut moved) = (0.0, 0.0);
        match event {
            Event::Allocated { bytes, tag, .. } => self.hold(tag, bytes),
            Event::Freed { bytes, tag, .. } => self.release(tag, bytes),
            Event::Retagged { bytes, from, to } => {
                self.release(from, bytes);
                self.hold(to, bytes);
            }
            Event::Evicted { bytes, tag } => {
                let site = self.site(tag);
                self.sites[site].evicted.add(charge(bytes));
                evicted = charge(bytes) as f64;
                // When the driver refuses to grow, evicting is how the device carries on.
                self.refused = None;
            }
            Event::Moved { bytes, .. } => {
                self.moved.add(bytes);
                moved = bytes as f64;
            }
            Event::Refused { bytes, tag } => self.refused = Some((self.site(tag), bytes)),
            Event::BudgetSet { budget } => self.now.budget = budget,
            _ => return,
        }
        self.plot(Moment { evicted, moved, ..self.now });
    }

    fn plot(&mut self, moment: Moment) {
        self.run.push(moment);
        self.this_step.push(moment);
    }

    fn hold(&mut self, tag: Tag, bytes: usize) {
        let (site, bytes) = (self.change(tag), charge(bytes));
        site.held.add(bytes);
        let purpose = site.purpose;
        self.now.stack[purpose] += bytes;
        self.now.live += bytes;
        if self.now.live >= self.peak.live {
            self.peak = self.now;
            for index in self.changed.drain(..) {
                let site = &mut self.sites[index];
                (site.at_peak, site.has_changed) = (site.held, false);
            }
        }
    }

    fn release(&mut self, tag: Tag, bytes: usize) {
        let site = self.change(tag);
        // It holds less only if someone else has taken events from the log.
        let (purpose, bytes) = (site.purpose, charge(bytes).min(site.held.bytes));
        site.held.bytes -= bytes;
        site.held.count = site.held.count.saturating_sub(1);
        self.now.stack[purpose] -= bytes;
        self.now.live -= bytes;
    }

    fn change(&mut self, tag: Tag) -> &mut Site {
        let index = self.site(tag);
        if !std::mem::replace(&mut self.sites[index].has_changed, true) {
            self.changed.push(index);
        }
        &mut self.sites[index]
    }

    fn site(&mut self, tag: Tag) -> usize {
        *self.site_of.entry(tag).or_insert_with(|| {
            let purpose = PURPOSES.iter().position(|&purpose| purpose == tag.purpose);
            let purpose = purpose.unwrap_or(PURPOSES.len() - 1);
            let (file, line, label) = (tag.site.file(), tag.site.line(), tag.label);
            self.sites.push(Site { file, line, label, purpose, ..Site::default() });
            self.sites.len() - 1
        })
    }

    pub fn end_step(&mut self, loss: Option<f32>, recipes: usize) {
        self.steps += 1;
        self.sites.iter_mut().for_each(|site| site.growth.note(self.steps, site.held.bytes));
        self.recipes.note(self.steps, recipes);
        let (Moment { step, live, .. }, loss) = (self.now, loss.filter(|loss| loss.is_finite()));
        let losses = loss.iter().count();
        self.step_ends.push(StepEnd { step, live, loss: loss.unwrap_or(0.0).into(), losses });

        self.keep_peak_step();
        (self.this_step, self.refused) = Default::default();
        self.now.step += 1;
        self.this_step.push(self.now);
    }

    /// Keeps the step under way in detail, if the peak is in it.
    pub fn keep_peak_step(&mut self) {
        if self.peak.step == self.now.step {
            self.peak_step.clone_from(&self.this_step);
        }
    }
}

/// What a block counts against the budget.
fn charge(bytes: usize) -> usize {
    bytes.next_multiple_of(gpu_alloc::ALIGNMENT)
}
