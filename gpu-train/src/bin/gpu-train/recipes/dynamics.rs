//! `dynamics`: finds a sparse `x' = x + (A + pB)x + uC + pD + E` from a trajectory.
//!
//! The states and the inputs are standardized, and the changes divided by their root mean square, so
//! that one learning rate and one penalty suit any units and offsets. A loss of 1 is then that of
//! predicting no change. `D` and `E` are what offsets add to a system that has neither.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use clap::{ArgAction, Args};
use gpu_nn::functional::linear;
use gpu_nn::{Adam, Module, Parameter, mse_loss};
use gpu_tensor::{DType, Device, Result, Tensor};
use gpu_train::formats::Trajectory;
use gpu_train::{Error, Loader, State};
use serde_json::json;

use super::equations::{Means, Units, Weights, equations};
use super::{Input, Recipe, Trained, fingerprint, metrics};
use crate::export::Export;
use crate::note;
use crate::options::not_negative;
use crate::outcome::Outcome;
use crate::run::Run;
use crate::sample::{Request, Sample};
use crate::saved::Saved;

const STEPS: usize = 3000;
const MIN_ROWS: usize = 11;
/// How many terms `train` lists, and `sample` does by default.
const LISTED: usize = 1000;
/// The least change, as a share of its state, that rounding disturbs by only a few percent.
const FINEST_CHANGE: f64 = 16.0 * f32::EPSILON as f64;

#[derive(Args)]
#[command(next_help_heading = "Model")]
pub struct Dynamics {
    /// The weight of the L1 penalty
    #[arg(long, value_name = "WEIGHT", default_value_t = 1e-4, value_parser = not_negative)]
    l1: f64,

    /// The least share of a state's change for which a term is listed
    #[arg(long, value_name = "SHARE", default_value_t = 0.02, value_parser = not_negative)]
    threshold: f64,

    /// Fit a constant and a term in p alone, as states and inputs need that do not rest at 0
    #[arg(long, value_name = "BOOL", default_value_t = true, action = ArgAction::Set)]
    constant: bool,

    /// The file's encoding, such as windows-1251 or shift_jis [default: UTF-8, else windows-1252]
    #[arg(long, value_name = "LABEL")]
    encoding: Option<String>,
}

pub struct Transitions {
    /// The states, their changes, `u` and `p`, with a row for each transition.
    tables: [Vec<f32>; 4],
    units: Units,
    /// The last tenth is held out.
    training: usize,
}

/// Columns, less their means and divided by their scales.
struct Normalized {
    values: Vec<f32>,
    /// Zeros, unless they are centered.
    means: Vec<f64>,
    scales: Vec<f64>,
}

impl Normalized {
    fn new(values: impl Iterator<Item = f64> + Clone, width: usize, is_centered: bool) -> Self {
        let rows = (values.clone().count() / width) as f64;
        let cells = || values.clone().zip((0..width).cycle());
        let mean_of = |measure: &dyn Fn(f64, usize) -> f64| -> Vec<f64> {
            let mut sums = vec![0.0; width];
            cells().for_each(|(value, column)| sums[column] += measure(value, column));
            sums.into_iter().map(|sum| sum / rows).collect()
        };
        let means = if is_centered { mean_of(&|value, _| value) } else { vec![0.0; width] };
        let squares = mean_of(&|value, column| (value - means[column]).powi(2));
        let scales: Vec<_> =
            squares.iter().map(|&it| if it > 0.0 { it.sqrt() } else { 1.0 }).collect();
        let values = cells().map(|(value, at)| ((value - means[at]) / scales[at]) as f32).collect();
        Self { values, means, scales }
    }
}

#[derive(Module)]
struct Model {
    a: Parameter,
    b: Parameter,
    c: Parameter,
    d: Option<Parameter>,
    e: Option<Parameter>,
}

impl Model {
    fn new(units: &Units, device: &Device) -> Result<Self> {
        let width = units.names.len();
        let zeros = |shape: &[usize]| Parameter::new(Tensor::zeros(shape, DType::F32, device)?);
        let offset = || units.means.is_some().then(|| zeros(&[width])).transpose();
        let (a, b, c) = (zeros(&[width, width])?, zeros(&[width, width])?, zeros(&[width])?);
        Ok(Self { a, b, c, d: offset()?, e: offset()? })
    }

    fn error(&self, [x, change, u, p]: &[Tensor; 4]) -> Result<Tensor> {
        let [a, b, c] = [&self.a, &self.b, &self.c].map(Parameter::tensor);
        let [d, e] = [&self.d, &self.e].map(|offset| offset.as_ref().map(Parameter::tensor));
        let of_states = (linear(x, &a, e.as_ref())? + p * linear(x, &b, d.as_ref())?)?;
        mse_loss(&(of_states + u * c)?, change)
    }

    /// Like the error, it is a mean over the states. The constant is free.
    fn penalty(&self) -> Result<Tensor> {
        let mut rest = [&self.b, &self.c].into_iter().chain(&self.d);
        let size = |weight: &Parameter| weight.tensor().norm(1.0, ..);
        rest.try_fold(size(&self.a)?, |sum, weight| sum + size(weight)?)? / self.c.shape()[0] as f64
    }

    fn weights(&self) -> Result<Weights> {
        let read = |weight: &Parameter| weight.tensor().to_vec::<f32>();
        let [d, e] = [&self.d, &self.e].map(|offset| offset.as_ref().map(read).transpose());
        Ok(Weights { a: read(&self.a)?, b: read(&self.b)?, c: read(&self.c)?, offsets: d?.zip(e?) })
    }
}

impl Recipe for Dynamics {
    const NAME: &str = "dynamics";
    const ABOUT: &str = "A sparse bilinear system, on a CSV or .npy table of u, p and the states";
    const BATCH: &str = "256";
    const LEARNING_RATE: &str = "0.02";
    const FORMER_DEFAULTS: &[&str] = &["--constant=false"];

    type Data = Transitions;

    fn read(&self, path: &Path, _: usize) -> gpu_train::Result<Input<Transitions>> {
        let table = Trajectory::read_in(path, self.encoding.as_deref())?;
        let (rows, width) = (table.rows(), table.width());
        if rows < MIN_ROWS {
            let reason = format!("it is too short: it needs {MIN_ROWS} rows, and has {rows}");
            return Err(Error::data(path, reason));
        }
        let Trajectory { u, p, states, names, ignored, notices, .. } = table;
        let fingerprint = fingerprint(&[&u, &p, &states].map(|part| bytemuck::cast_slice(part)));
        let (count, training) = (rows - 1, rows - 1 - (rows - 1) / 10);
        note(format_args!("data: {rows} rows of {width} states, {} held out", count - training));
        if !ignored.is_empty() {
            note(format_args!("columns left out: {ignored:?}"));
        }
        notices.iter().for_each(note);

        let wide = |&value: &f32| f64::from(value);
        let changes = states[width..].iter().zip(&states).map(|(next, now)| wide(next) - wide(now));
        let change = Normalized::new(changes, width, false);
        let [x, u, p] = [(&states, width), (&u, 1), (&p, 1)].map(|(table, width)| {
            Normalized::new(table[..count * width].iter().map(wide), width, self.constant)
        });
        for (at, name) in names.iter().enumerate() {
            let moves = change.values.iter().skip(at).step_by(width).any(|&step| step != 0.0);
            if moves && change.scales[at] < FINEST_CHANGE * x.means[at].abs() {
                note(format_args!(
                    "{name:?} changes by little more than f32 rounds it: subtract its offset"
                ));
            }
        }
        let means = self.constant.then(|| Means { states: x.means, u: u.means[0], p: p.means[0] });
        let (states, changes) = (x.scales, change.scales);
        let units = Units { names, states, changes, u: u.scales[0], p: p.scales[0], means };
        let tables = [x.values, change.values, u.values, p.values];
        let data = Arc::new(Transitions { tables, units, training });
        Ok(Input { data, largest_batch: training, fingerprint })
    }

    fn train(&self, data: &Arc<Transitions>, run: &Run<'_>) -> gpu_train::Result<Outcome> {
        let Transitions { tables, units, training } = &**data;
        let model = Model::new(units, run.device)?;
        let mut adam = Adam::new(model.parameters(), run.settings.learning_rate)?;
        let state = State::new().module("model", &model).optimizer("adam", &adam);

        let count = tables[2].len();
        let [x, change, u, p] = tables
            .each_ref()
            .map(|table| Tensor::from_slice(table, &[count, table.len() / count], run.device));
        let tables = [x?, change?, u?, p?];
        let rows = |Range { start, end }| -> Result<_> {
            let [x, change, u, p] =
                tables.each_ref().map(|table| table.narrow(0, start, end - start));
            Ok([x?, change?, u?, p?])
        };

        let validate = || {
            let [error] = run.mean_over(count - training, |Range { start, end }| {
                Ok([model.error(&rows(training + start..training + end)?)?])
            })?;
            Ok(metrics([("held_out_loss", error)]))
        };
        let mut loader = Loader::on_device(rows(0..*training)?, run.sampler())?;
        let loss = |batch| model.error(&batch)? + self.l1 * model.penalty()?;
        let history = run
            .trainer(state.metadata("units", json!(units).to_string()), STEPS, validate)
            .run(&mut loader, |step| step.update(&mut adam, loss))?;

        let outcome = Outcome::new(history, &model);
        if !run.is_real() {
            return Ok(outcome);
        }
        let (terms, count) = model.weights()?.terms(units, self.threshold, LISTED);
        let outcome = outcome.detail("terms", json!(terms)).detail("term_count", count.into());
        Ok(outcome.sample(&equations(&terms, count)))
    }
}

impl Trained for Dynamics {
    fn sample(&self, saved: &Saved, request: &Request) -> gpu_train::Result<Sample> {
        let units: Units =
            serde_json::from_value(saved.value("units")?).map_err(|error| saved.fault(error))?;
        let model = saved.restored("model", Model::new(&units, &saved.device)?)?;
        let (terms, count) =
            model.weights()?.terms(&units, self.threshold, request.count.unwrap_or(LISTED));
        Ok(Sample::Text(equations(&terms, count)))
    }

    fn export(&self, export: &Export<'_>) -> gpu_train::Result<()> {
        let input =
            "the states x, u and p, each less its entry in `units.means` and over that in `units`";
        let output =
            "(a + p b) x + u c + p d + e, which times `units.changes` is the change of the states";
        let units: serde_json::Value = export.saved.value("units")?;
        export.plain("model", json!({ "input": input, "output": output, "units": units }))
    }
}
