//! `gpu-train plan`: what memory a job needs.

use clap::{ArgMatches, Args};
use gpu_tensor::ByteSize;
use gpu_train::formats::Budget;
use gpu_train::{Error, Fit, Peak, Planner, Rank, Result};
use serde_json::{Map, json};

use crate::job::Job;
use crate::options::{MAX_BATCH, parsed, up_to};
use crate::recipes::Recipe;

/// Where the budgets that are compared lie, from the smallest to the peak.
const RUNGS: [f64; 3] = [0.25, 0.5, 0.75];

#[derive(Args)]
#[group(skip)]
#[command(next_help_heading = "Plan")]
pub struct Options {
    /// The memory of a card to plan for, such as 8GiB, of which 1 GiB is set aside for its context
    #[arg(long, value_name = "SIZE")]
    card: Option<ByteSize>,

    /// How many ranks will train together. The plan is that of each
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = up_to(4096))]
    ranks: usize,
}

struct Plan {
    peak: Peak,
    /// From the smallest that was found, upwards.
    budgets: Vec<Fit>,
    verdict: Option<Verdict>,
}

struct Verdict {
    limit: ByteSize,
    fit: Option<Fit>,
    largest_batch: Option<usize>,
}

pub fn run<R: Recipe>(matches: &ArgMatches) -> Result<String> {
    let Options { card, ranks } = parsed(matches)?;
    let job = Job::<R>::new(matches, Rank::new(0, ranks)?)?;
    if job.options.report.is_some() {
        let advice = "for a --report with no GPU, use `train --device dry-run`";
        return Err(Error::Usage(advice.into()));
    }
    let room = card.map(|card| ByteSize(card.0.saturating_sub(Planner::CARD_OVERHEAD.0)));
    let limit = match (job.options.hardware.budget, room) {
        (None, room) => room,
        (Some(budget), Some(room)) => Some(budget.of(room).min(room)),
        (Some(Budget::Size(size)), None) => Some(size),
        (Some(_), None) => return Err(Error::Usage("a --budget in percent needs --card".into())),
    };

    let planner = job.planner(job.options.hardware.builder());
    let (peak, smallest) = (planner.peak()?, planner.smallest_budget()?);
    let (mut budgets, gap) = (vec![smallest], peak.bytes.0.saturating_sub(smallest.budget.0));
    for rung in RUNGS.into_iter().filter(|_| gap > 0) {
        budgets.extend(planner.fit(ByteSize(smallest.budget.0 + (gap as f64 * rung) as usize))?);
    }
    let verdict = limit.map(|limit| -> Result<_> {
        let largest_batch = planner.largest_batch(limit, job.input.largest_batch.min(MAX_BATCH))?;
        Ok(Verdict { limit, fit: planner.fit(limit)?, largest_batch })
    });
    let plan = Plan { peak, budgets, verdict: verdict.transpose()? };
    Ok(if job.options.json { plan.json() } else { plan.text(job.settings.batch, card) })
}

impl Plan {
    fn is_steady(&self) -> bool {
        let asked = self.verdict.iter().flat_map(|verdict| &verdict.fit);
        self.budgets.iter().chain(asked).all(|fit| fit.steady)
    }

    fn text(&self, batch: usize, card: Option<ByteSize>) -> String {
        let mut lines = vec![format!("peak with no budget: {}, at batch {batch}", self.peak.bytes)];
        let shares = self.peak.by_purpose.iter();
        lines.extend(shares.map(|(purpose, bytes)| format!("  {bytes:>10}  {purpose}")));

        lines.push(format!("\nnear-smallest budget: {}", self.budgets[0].budget));
        lines.push(format!("  {:>10}  extra compute  times as long", "budget"));
        for Fit { budget, extra_compute, slowdown, .. } in &self.budgets {
            lines.push(format!(
                "  {budget:>10}  {:>12.0}%  {slowdown:>13.2}",
                100.0 * extra_compute
            ));
        }
        if !self.is_steady() {
            lines.push("the steps that were tried differ, so a later one may need more".into());
        }

        let overhead = Planner::CARD_OVERHEAD;
        let Some(Verdict { limit, fit, largest_batch }) = &self.verdict else {
            let needed = ByteSize(self.peak.bytes.0 + overhead.0);
            lines.push(format!(
                "\nwith {overhead} for its context, a card of {needed} holds the peak"
            ));
            lines.push("give --budget or --card to learn the largest batch that fits".into());
            return lines.join("\n");
        };
        lines.push(String::new());
        lines.extend(card.map(|card| format!("card: {card}, less {overhead} for its context")));
        lines.push(match fit {
            Some(Fit { peak, slowdown, .. }) => {
                format!("it fits in {limit}, with a peak of {peak}, and takes {slowdown:.2} times as long")
            }
            None => format!("it does not fit in {limit}"),
        });
        lines.push(match largest_batch {
            Some(batch) => format!("largest batch that fits: {batch}"),
            None => "not even a batch of 1 fits".into(),
        });
        lines.join("\n")
    }

    fn json(&self) -> String {
        let shares = self.peak.by_purpose.iter();
        let shares = shares.map(|(purpose, bytes)| (purpose.to_string(), bytes.0.into()));
        let budgets =
            self.budgets.iter().map(|Fit { budget, peak, extra_compute, slowdown, .. }| {
                json!({
                    "budget_bytes": budget.0,
                    "peak_live_bytes": peak.0,
                    "extra_compute": extra_compute,
                    "slowdown": slowdown,
                })
            });
        let mut json = json!({
            "peak_live_bytes": self.peak.bytes.0,
            "unbudgeted_peak_bytes": self.peak.bytes.0,
            "peak_by_purpose": shares.collect::<Map<_, _>>(),
            "smallest_budget_bytes": self.budgets[0].budget.0,
            "steady": self.is_steady(),
            "budgets": budgets.collect::<Vec<_>>(),
        });
        if let Some(Verdict { limit, fit, largest_batch }) = self.verdict {
            (json["limit_bytes"], json["fits"]) = (limit.0.into(), fit.is_some().into());
            json["largest_batch"] = largest_batch.into();
            if let Some(Fit { peak, extra_compute, slowdown, .. }) = fit {
                json["slowdown"] = slowdown.into();
                (json["peak_live_bytes"], json["extra_compute"]) =
                    (peak.0.into(), extra_compute.into());
            }
        }
        json.to_string()
    }
}
