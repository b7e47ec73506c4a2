//! `gpu-train plan`: what memory a job needs.

use std::fmt::Display;

use clap::{ArgMatches, Args};
use gpu_tensor::{ByteSize, DeviceBuilder};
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

    /// What the link between host and card moves in a second, as `doctor` measures it [default: 50GiB]
    #[arg(long, value_name = "SIZE")]
    link_rate: Option<ByteSize>,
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
    /// If it does not fit, the host budget with which it would.
    spilling: Option<Fit>,
}

pub fn run<R: Recipe>(matches: &ArgMatches) -> Result<String> {
    let Options { card, ranks, link_rate } = parsed(matches)?;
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

    let device =
        link_rate.into_iter().fold(job.options.hardware.builder(), DeviceBuilder::link_rate);
    let planner = job.planner(device)?;
    let (peak, smallest) = (planner.peak()?, planner.smallest_budget()?);
    let (mut budgets, gap) = (vec![smallest], peak.bytes.0.saturating_sub(smallest.budget.0));
    for rung in RUNGS.into_iter().filter(|_| gap > 0) {
        budgets.extend(planner.fit(ByteSize(smallest.budget.0 + (gap as f64 * rung) as usize))?);
    }
    let verdict = limit.map(|limit| -> Result<_> {
        let largest_batch = planner.largest_batch(limit, job.input.largest_batch.min(MAX_BATCH))?;
        let fit = planner.fit(limit)?;
        let spilling = if fit.is_none() { planner.fit_with_host(limit)? } else { None };
        Ok(Verdict { limit, fit, largest_batch, spilling })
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
        let has_host = self.budgets[0].host_budget.0 > 0;
        let host_column =
            |text: &dyn Display| if has_host { format!("  {text:>11}") } else { String::new() };
        lines.push(format!(
            "  {:>10}  extra compute  times as long{}",
            "budget",
            host_column(&"on the host")
        ));
        for Fit { budget, extra_compute, slowdown, host_peak, .. } in &self.budgets {
            let (percent, host) = (100.0 * extra_compute, host_column(host_peak));
            lines.push(format!("  {budget:>10}  {percent:>12.0}%  {slowdown:>13.2}{host}"));
        }
        if !self.is_steady() {
            lines.push("the steps that were tried differ, so a later one may need more".into());
        }

        let overhead = Planner::CARD_OVERHEAD;
        let Some(Verdict { limit, fit, largest_batch, spilling }) = &self.verdict else {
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
            Some(Fit { peak, host_peak, slowdown, .. }) => {
                let host = if has_host { format!(" and {host_peak} on the host") } else { String::new() };
                format!("it fits in {limit}, with a peak of {peak}{host}, and takes {slowdown:.2} times as long")
            }
            None => format!("it does not fit in {limit}"),
        });
        lines.extend(spilling.map(|Fit { host_budget, slowdown, .. }| {
            let flag = host_budget.to_string().replace(' ', "");
            format!("with --host-budget {flag} it fits, and takes {slowdown:.2} times as long")
        }));
        lines.push(match largest_batch {
            Some(batch) => format!("largest batch that fits: {batch}"),
            None => "not even a batch of 1 fits".into(),
        });
        lines.join("\n")
    }

    fn json(&self) -> String {
        let shares = self.peak.by_purpose.iter();
        let shares = shares.map(|(purpose, bytes)| (purpose.to_string(), bytes.0.into()));
        let budgets = self.budgets.iter().map(
            |Fit { budget, peak, host_peak, extra_compute, slowdown, .. }| {
                json!({
                    "budget_bytes": budget.0,
                    "peak_live_bytes": peak.0,
                    "peak_host_bytes": host_peak.0,
                    "extra_compute": extra_compute,
                    "slowdown": slowdown,
                })
            },
        );
        let mut json = json!({
            "peak_live_bytes": self.peak.bytes.0,
            "unbudgeted_peak_bytes": self.peak.bytes.0,
            "peak_by_purpose": shares.collect::<Map<_, _>>(),
            "smallest_budget_bytes": self.budgets[0].budget.0,
            "steady": self.is_steady(),
            "budgets": budgets.collect::<Vec<_>>(),
        });
        if let Some(Verdict { limit, fit, largest_batch, spilling }) = self.verdict {
            (json["limit_bytes"], json["fits"]) = (limit.0.into(), fit.is_some().into());
            json["largest_batch"] = largest_batch.into();
            if let Some(Fit { host_budget, slowdown, .. }) = spilling {
                json["with_host"] =
                    json!({ "host_budget_bytes": host_budget.0, "slowdown": slowdown });
            }
            if let Some(Fit { peak, host_peak, extra_compute, slowdown, .. }) = fit {
                (json["slowdown"], json["peak_host_bytes"]) = (slowdown.into(), host_peak.0.into());
                (json["peak_live_bytes"], json["extra_compute"]) =
                    (peak.0.into(), extra_compute.into());
            }
        }
        json.to_string()
    }
}
