//! `gpu-train plan`: what memory a job needs.

use std::fmt::Display;
use std::iter::successors;
use std::panic::resume_unwind;
use std::thread;

use clap::{ArgMatches, Args};
use gpu_tensor::{ByteSize, DeviceBuilder, Precision};
use gpu_train::formats::Budget;
use gpu_train::{Error, Fit, Peak, Planner, Rank, Result};
use serde_json::{Map, json};

use crate::job::Job;
use crate::options::{MAX_BATCH, Settings, parsed, up_to};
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
    precision: Precision,
    peak: Peak,
    /// From the smallest that was found, upwards.
    budgets: Vec<Fit>,
    verdict: Option<Verdict>,
}

struct Verdict {
    limit: ByteSize,
    fit: Option<Fit>,
    largest_batch: Option<usize>,
    way: Option<Way>,
}

/// How a job is made to fit.
struct Way {
    flags: String,
    fit: Fit,
}

/// It tries the job as it is, then the same updates from smaller batches, and then both with a host budget.
fn way_to_fit<R: Recipe>(
    job: &Job<R>,
    device: &DeviceBuilder,
    limit: ByteSize,
) -> Result<Option<Way>> {
    let Settings { batch, accumulate, precision, .. } = job.settings;
    let smaller = |&size: &usize| (1..=size / 2).rev().find(|it| batch.is_multiple_of(*it));
    for adds_host in [false, true] {
        for size in successors(Some(batch), smaller) {
            let accumulate = accumulate * batch / size;
            let planner = job.planner_with(
                device.clone(),
                Settings { batch: size, accumulate, ..job.settings },
            )?;
            let fit = if adds_host { planner.fit_with_host(limit) } else { planner.fit(limit) };
            let Some(fit) = fit? else { continue };
            let mut flags = format!("--precision {precision} --batch {size}");
            if accumulate > 1 {
                flags += &format!(" --accumulate {accumulate}");
            }
            for (flag, size) in [("budget", limit), ("host-budget", fit.host_budget)]
                .into_iter()
                .filter(|it| it.1.0 > 0)
            {
                let short = size.to_string().replace(' ', "");
                let is_exact = short.parse().is_ok_and(|read: ByteSize| read == size);
                flags +=
                    &format!(" --{flag} {}", if is_exact { short } else { size.0.to_string() });
            }
            return Ok(Some(Way { flags, fit }));
        }
    }
    Ok(None)
}

pub fn run<R: Recipe>(matches: &ArgMatches) -> Result<String> {
    let Options { card, ranks, link_rate } = parsed(matches)?;
    let job = Job::<R>::new(matches, Rank::new(0, ranks)?, true)?;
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
    let planner = || job.planner(device.clone());
    let plan = thread::scope(|scope| -> Result<_> {
        let verdict = limit.map(|limit| {
            let (job, device) = (&job, &device);
            scope.spawn(move || -> Result<_> {
                let (planner, most) = (planner()?, job.input.largest_batch.min(MAX_BATCH));
                let (fit, largest_batch) =
                    (planner.fit(limit)?, planner.largest_batch(limit, most)?);
                Ok(Verdict { limit, fit, largest_batch, way: way_to_fit(job, device, limit)? })
            })
        });
        let planner = planner()?;
        let (peak, smallest) = (planner.peak()?, planner.smallest_budget()?);
        let (mut budgets, gap) = (vec![smallest], peak.bytes.0.saturating_sub(smallest.budget.0));
        for rung in RUNGS.into_iter().filter(|_| gap > 0) {
            budgets
                .extend(planner.fit(ByteSize(smallest.budget.0 + (gap as f64 * rung) as usize))?);
        }
        let verdict =
            verdict.map(|search| search.join().unwrap_or_else(|panic| resume_unwind(panic)));
        Ok(Plan { precision: job.settings.precision, peak, budgets, verdict: verdict.transpose()? })
    })?;
    Ok(if job.options.json { plan.json() } else { plan.text(job.settings.batch, card) })
}

impl Plan {
    fn is_steady(&self) -> bool {
        let asked = self.verdict.iter().flat_map(|verdict| &verdict.fit);
        self.budgets.iter().chain(asked).all(|fit| fit.steady)
    }

    fn text(&self, batch: usize, card: Option<ByteSize>) -> String {
        let (peak, precision) = (self.peak.bytes, self.precision);
        let mut lines =
            vec![format!("peak with no budget: {peak}, at batch {batch} in {precision}")];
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
        let Some(Verdict { limit, fit, largest_batch, way }) = &self.verdict else {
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
        lines.push(match largest_batch {
            Some(batch) => format!("largest batch that fits: {batch}"),
            None => "not even a batch of 1 fits".into(),
        });
        lines.push(match way {
            Some(Way { flags, fit }) => format!(
                "\nthese flags fit, and take {:.2} times as long as with no budget:\n  {flags}",
                fit.slowdown
            ),
            None => {
                "no host budget helps, since one op needs more: make the model or its input smaller"
                    .into()
            }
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
            "precision": self.precision.to_string(),
            "steady": self.is_steady(),
            "budgets": budgets.collect::<Vec<_>>(),
        });
        if let Some(Verdict { limit, fit, largest_batch, way }) = &self.verdict {
            (json["limit_bytes"], json["fits"]) = (limit.0.into(), fit.is_some().into());
            json["largest_batch"] = (*largest_batch).into();
            if let Some(Way { flags, fit }) = way {
                (json["flags"], json["flags_slowdown"]) =
                    (flags.as_str().into(), fit.slowdown.into());
            }
            if let Some(Fit { peak, host_peak, extra_compute, slowdown, .. }) = *fit {
                (json["slowdown"], json["peak_host_bytes"]) = (slowdown.into(), host_peak.0.into());
                (json["peak_live_bytes"], json["extra_compute"]) =
                    (peak.0.into(), extra_compute.into());
            }
        }
        json.to_string()
    }
}
