//! The training loop.

mod best;
mod events;
mod folder;
mod progress;
mod session;
mod step;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use gpu_tensor::{Device, Tensor};

use crate::checkpoint::State;
use crate::data::Loader;
use crate::error::{Error, Result};
use crate::interrupt::Interrupt;
use crate::parallel::ProcessGroup;
pub use best::Goal;
pub use folder::Earlier;
use session::Session;
use step::Rules;
pub use step::Step;

/// Measures of a model, by name.
pub type Metrics = BTreeMap<String, f64>;

/// How a run went.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct History {
    /// The steps done, those before a resume included.
    pub steps: usize,
    /// The loss of the first of them.
    pub first_loss: Option<f32>,
    /// The loss of the last.
    pub final_loss: Option<f32>,
    /// The loss of each step that this call took.
    pub losses: Vec<f32>,
    /// The last validation.
    pub metrics: Metrics,
    /// How long this call took.
    pub elapsed: Duration,
    /// How much of that it waited for batches.
    pub waited_for_data: Duration,
    /// The step of the [best validation](Trainer::keep_best), and its measure.
    pub best: Option<(usize, f64)>,
}

/// A training loop around your own step: see the [crate's example](crate).
///
/// On a dry run it shows nothing, and neither reads nor writes its folder.
#[must_use = "nothing is trained until it is run"]
pub struct Trainer<'a> {
    device: Device,
    group: ProcessGroup,
    state: State,
    steps: usize,
    rules: Rules,
    schedule: Box<dyn Fn(usize) -> f64 + 'a>,
    validate: Option<Box<dyn FnMut() -> Result<Metrics> + 'a>>,
    validate_every: usize,
    goal: Option<(String, Goal)>,
    patience: Option<usize>,
    folder: Option<(PathBuf, Earlier)>,
    tensorboard: bool,
    save_every: Option<usize>,
    interrupt: Interrupt,
    report: Option<(PathBuf, String)>,
    quiet: bool,
}

impl<'a> Trainer<'a> {
    /// A run of `steps` in all, those before a resume included. `state` is what it saves and resumes,
    /// and must hold all that a step changes but the device's generator and the loader.
    pub fn new(device: &Device, state: State, steps: usize) -> Self {
        Self {
            device: device.clone(),
            group: ProcessGroup::alone(device),
            state: state.generator("device", device.generator()),
            steps,
            rules: Rules { accumulate: 1, max_norm: None },
            schedule: Box::new(|_| 1.0),
            validate: None,
            validate_every: 0,
            goal: None,
            patience: None,
            folder: None,
            tensorboard: false,
            save_every: None,
            interrupt: Interrupt::new(),
            report: None,
            quiet: false,
        }
    }

    /// Scales every learning rate by a function of the step, such as those in [`crate::schedule`].
    pub fn schedule(self, share: impl Fn(usize) -> f64 + 'a) -> Self {
        Self { schedule: Box::new(share), ..self }
    }

    /// Limits the joint norm of the gradients of each update.
    pub fn clip(self, max_norm: f64) -> Self {
        Self { rules: Rules { max_norm: Some(max_norm), ..self.rules }, ..self }
    }

    /// Makes each [update](Step::update) from this many batches, as if they were one. Their
    /// gradients are summed in place. The default is 1.
    pub fn accumulate(self, batches: usize) -> Self {
        Self { rules: Rules { accumulate: batches, ..self.rules }, ..self }
    }

    /// Calls `measure` after the last step and, unless `every` is 0, after every so many. It runs
    /// with no gradients, and what it draws from the device's generator does not change training.
    /// Wrap its work in [`evaluate`](gpu_nn::evaluate), or dropout and BatchNorm act as in training.
    pub fn validate(self, every: usize, measure: impl FnMut() -> Result<Metrics> + 'a) -> Self {
        Self { validate: Some(Box::new(measure)), validate_every: every, ..self }
    }

    /// Follows one `metric` of the validations, and keeps the checkpoint of the best in the folder, as
    /// `best.safetensors`.
    pub fn keep_best(self, metric: impl Into<String>, goal: Goal) -> Self {
        Self { goal: Some((metric.into(), goal)), ..self }
    }

    /// Ends the run, as if it were done, after this many validations in a row that are not the
    /// [best](Self::keep_best).
    pub fn stop_early(self, patience: usize) -> Self {
        Self { patience: Some(patience), ..self }
    }

    /// Whether the folder gets the metrics as TensorBoard's event files too.
    pub fn tensorboard(self, tensorboard: bool) -> Self {
        Self { tensorboard, ..self }
    }

    /// Keeps `checkpoint.safetensors` and `metrics.jsonl` in a folder, which is made if need be.
    pub fn folder(self, path: impl Into<PathBuf>, earlier: Earlier) -> Self {
        Self { folder: Some((path.into(), earlier)), ..self }
    }

    /// Saves after every so many steps, in place of once a minute. It always saves at the end.
    pub fn save_every(self, steps: usize) -> Self {
        Self { save_every: Some(steps), ..self }
    }

    /// Saves and stops when `interrupt` is raised, as [`Interrupt::on_signals`] is by Ctrl-C.
    pub fn stop_on(self, interrupt: &Interrupt) -> Self {
        Self { interrupt: interrupt.clone(), ..self }
    }

    /// Writes a [`MemoryReport`](crate::MemoryReport) to `path` however the run ends, on a dry run too.
    pub fn report(self, path: impl Into<PathBuf>, title: impl Into<String>) -> Self {
        Self { report: Some((path.into(), title.into())), ..self }
    }

    /// Trains as one rank of `group`. It starts from rank 0's state, [shards](Loader::shard) the
    /// loader, averages each update's gradients, and takes rank 0's buffers after each step. Only
    /// rank 0 shows progress and writes files. If any rank fails, the others stop.
    /// Where rank 0 returns [`Error::Stopped`], they return the bare cause.
    pub fn parallel(self, group: &ProcessGroup) -> Self {
        Self { group: group.clone(), ..self }
    }

    /// Whether to show nothing on standard error.
    pub fn quiet(self, quiet: bool) -> Self {
        Self { quiet, ..self }
    }

    /// Calls `step` until the total is reached. It makes any number of [updates](Step::update), and
    /// returns the loss to show.
    ///
    /// A loss, or any of the state, that stops being finite ends the run with [`Error::Diverged`],
    /// and the last checkpoint stays. Out of memory, interrupted or left by a rank, it saves the
    /// steps that are done and returns [`Error::Stopped`]. But a step that fails between two updates
    /// has left half of itself in the weights, so then the last checkpoint stays too.
    pub fn run<B: Send + 'static>(
        self,
        loader: &mut Loader<B>,
        mut step: impl FnMut(&mut Step<'_, B>) -> Result<Tensor>,
    ) -> Result<History> {
        if self.rules.accumulate == 0 {
            return Err(Error::Usage("an update must accumulate at least one batch".into()));
        }
        if self.goal.is_some() && self.validate.is_none() {
            return Err(Error::Usage("keeping the best needs a validation".into()));
        }
        if self
            .patience
            .is_some_and(|it| it == 0 || self.goal.is_none() || self.validate_every == 0)
        {
            let needs = "a patience of 1 or more, a best to keep, and validations along the way";
            return Err(Error::Usage(format!("stopping early needs {needs}")));
        }
        let group = self.group.clone();
        Session::start(self, loader).inspect_err(|error| group.leave(error))?.run(loader, &mut step)
    }
}
