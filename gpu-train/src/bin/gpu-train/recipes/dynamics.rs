//! `dynamics`: finds a sparse `x' = x + (A + pB)x + uC` from a trajectory.
//!
//! The states, their changes and the inputs are each divided by their root mean square, so that one
//! learning rate and one penalty suit any units. A loss of 1 is then that of predicting no change.

use std::fmt::Write;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use clap::Args;
use gpu_nn::functional::linear;
use gpu_nn::{Adam, Module, Parameter, mse_loss};
use gpu_tensor::{DType, Device, Result, Tensor};
use gpu_train::formats::Trajectory;
use gpu_train::{Error, Loader, State};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{Input, Recipe, fingerprint, metrics};
use crate::note;
use crate::options::not_negative;
use crate::outcome::Outcome;
use crate::run::Run;
use crate::sample::{Request, Sample};

const STEPS: usize = 3000;
const MIN_ROWS: usize = 11;
/// How many terms `train` lists, and `sample` does by default.
const LISTED: usize = 1000;

#[derive(Args)]
#[command(next_help_heading = "Model")]
pub struct Dynamics {
    /// The weight of the L1 penalty
    #[arg(long, value_name = "WEIGHT", default_value_t = 1e-4, value_parser = not_negative)]
    l1: f64,

    /// The least share of a state's change for which a term is listed
    #[arg(long, value_name = "SHARE", default_value_t = 0.02, value_parser = not_negative)]
    threshold: f64,
}

/// The names of the states, and what each column was divided by.
#[derive(Serialize, Deserialize)]
struct Units {
    names: Vec<String>,
    states: Vec<f64>,
    changes: Vec<f64>,
    u: f64,
    p: f64,
}

pub struct Transitions {
    /// The states, their changes, `u` and `p`, with a row for each transition.
    tables: [Vec<f32>; 4],
    units: Units,
    /// The last tenth is held out.
    training: usize,
}

/// Divides each column by its root mean square, which it returns too.
fn normalized(values: impl Iterator<Item = f64> + Clone, width: usize) -> (Vec<f32>, Vec<f64>) {
    let (mut squares, mut count) = (vec![0.0; width], 0);
    for value in values.clone() {
        squares[count % width] += value * value;
        count += 1;
    }
    let scale = |sum: f64| if sum > 0.0 { (sum / (count / width) as f64).sqrt() } else { 1.0 };
    let scales: Vec<_> = squares.into_iter().map(scale).collect();
    (values.zip(scales.iter().cycle()).map(|(value, by)| (value / by) as f32).collect(), scales)
}

#[derive(Module)]
struct Model {
    a: Parameter,
    b: Parameter,
    c: Parameter,
}

/// In the data's own units, `state` changes by `coefficient` times `factor`.
#[derive(Serialize)]
struct Term {
    state: String,
    factor: String,
    coefficient: f64,
}

impl Model {
    fn new(width: usize, device: &Device) -> Result<Self> {
        let zeros = |shape: &[usize]| Parameter::new(Tensor::zeros(shape, DType::F32, device)?);
        Ok(Self { a: zeros(&[width, width])?, b: zeros(&[width, width])?, c: zeros(&[width])? })
    }

    fn error(&self, [x, change, u, p]: &[Tensor; 4]) -> Result<Tensor> {
        let [a, b, c] = [&self.a, &self.b, &self.c].map(Parameter::tensor);
        mse_loss(&((linear(x, &a, None)? + p * linear(x, &b, None)?)? + u * c)?, change)
    }

    /// Like the error, it is a mean over the states.
    fn penalty(&self) -> Result<Tensor> {
        let [a, b, c] = [&self.a, &self.b, &self.c].map(|weight| weight.tensor().norm(1.0, ..));
        ((a? + b)? + c)? / self.c.shape()[0] as f64
    }

    /// Up to `most` of the terms that reach `threshold`, and how many do.
    fn terms(&self, units: &Units, threshold: f64, most: usize) -> Result<(Vec<Term>, usize)> {
        let [a, b, c] = [&self.a, &self.b, &self.c].map(|weight| weight.tensor().to_vec::<f32>());
        let (a, b, c, width) = (a?, b?, c?, units.names.len());
        let (mut terms, mut count) = (Vec::new(), 0);
        for (row, (state, change)) in units.names.iter().zip(&units.changes).enumerate() {
            let mut consider = |weight: f32, [input, name]: [&str; 2], scale: f64| {
                if f64::from(weight.abs()) >= threshold {
                    let coefficient = f64::from(weight) * change / scale;
                    let term = || Term {
                        state: state.clone(),
                        factor: [input, name].concat(),
                        coefficient,
                    };
                    terms.extend((count < most).then(term));
                    count += 1;
                }
            };
            for (matrix, input, factor) in [(&a, "", 1.0), (&b, "p*", units.p)] {
                let columns = units.names.iter().zip(&units.states);
                for (&weight, (name, scale)) in matrix[row * width..].iter().zip(columns) {
                    consider(weight, [input, name], factor * scale);
                }
            }
            consider(c[row], ["u", ""], units.u);
        }
        Ok((terms, count))
    }
}

/// A line for each state that changes, such as `x1' = x1 - 0.1 x2 + 0.5 u`.
fn equations(terms: &[Term], count: usize) -> String {
    let mut lines = Vec::new();
    for terms in terms.chunk_by(|a, b| a.state == b.state) {
        let mut line = format!("{0}' = {0}", terms[0].state);
        for Term { factor, coefficient, .. } in terms {
            let sign = if *coefficient < 0.0 { '-' } else { '+' };
            let four_digits = format!("{:.3e}", coefficient.abs()).parse().unwrap_or(f64::NAN);
            let _ = write!(line, " {sign} {four_digits:?} {factor}");
        }
        lines.push(line);
    }
    match count - terms.len() {
        _ if count == 0 => "no term reaches the threshold".into(),
        0 => lines.join("\n"),
        more => format!("{}\nand {more} more terms", lines.join("\n")),
    }
}

impl Recipe for Dynamics {
    const NAME: &str = "dynamics";
    const ABOUT: &str = "A sparse bilinear system, on a CSV or .npy table of u, p and the states";
    const BATCH: &str = "256";
    const LEARNING_RATE: &str = "0.02";

    type Data = Transitions;

    fn read(&self, path: &Path, _: usize) -> gpu_train::Result<Input<Transitions>> {
        let table = Trajectory::read(path)?;
        let (rows, width) = (table.rows(), table.width());
        if rows < MIN_ROWS {
            let reason = format!("it is too short: it needs {MIN_ROWS} rows, and has {rows}");
            return Err(Error::data(path, reason));
        }
        let Trajectory { u, p, states, names, ignored, .. } = table;
        let fingerprint = fingerprint(&[&u, &p, &states].map(|part| bytemuck::cast_slice(part)));
        let (count, training) = (rows - 1, rows - 1 - (rows - 1) / 10);
        note(format_args!("data: {rows} rows of {width} states, {} held out", count - training));
        if !ignored.is_empty() {
            note(format_args!("columns left out: {ignored:?}"));
        }

        let wide = |&value: &f32| f64::from(value);
        let changes = states[width..].iter().zip(&states).map(|(next, now)| wide(next) - wide(now));
        let (change, changes) = normalized(changes, width);
        let (x, states) = normalized(states[..count * width].iter().map(wide), width);
        let [(u, u_scale), (p, p_scale)] =
            [u, p].map(|input| normalized(input[..count].iter().map(wide), 1));
        let units = Units { names, states, changes, u: u_scale[0], p: p_scale[0] };
        let data = Arc::new(Transitions { tables: [x, change, u, p], units, training });
        Ok(Input { data, largest_batch: training, fingerprint })
    }

    fn train(&self, data: &Arc<Transitions>, run: &Run<'_>) -> gpu_train::Result<Outcome> {
        let Transitions { tables, units, training } = &**data;
        let model = Model::new(units.names.len(), run.device)?;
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
        let (terms, count) = model.terms(units, self.threshold, LISTED)?;
        let outcome = outcome.detail("terms", json!(terms)).detail("term_count", count.into());
        Ok(outcome.sample(&equations(&terms, count)))
    }

    fn sample(&self, request: &Request) -> gpu_train::Result<Sample> {
        let units: Units = serde_json::from_value(request.saved("units")?)
            .map_err(|error| Error::data(request.checkpoint.path(), error))?;
        let model = request.restored("model", Model::new(units.names.len(), &request.device)?)?;
        let (terms, count) =
            model.terms(&units, self.threshold, request.count.unwrap_or(LISTED))?;
        Ok(Sample::Text(equations(&terms, count)))
    }
}
