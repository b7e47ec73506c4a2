//! A run under way.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use gpu_tensor::{DType, Device, DeviceKind, Parameter, Role, Tensor, no_grad};
use serde_json::Value;

use super::best::Best;
use super::folder::{Earlier, Folder};
use super::progress::Progress;
use super::{History, Step, Trainer};
use crate::checkpoint::{Checkpoint, State, is_worse, least_finite};
use crate::checksum::checksum;
use crate::data::{Loader, Position};
use crate::error::{Error, Result};
use crate::report::MemoryReport;

const SAVE_EVERY: Duration = Duration::from_secs(60);
/// How often the metrics are flushed, and hold the device's memory, which takes a driver call.
const MEMORY_EVERY: usize = 100;

type StepFn<'a, B> = dyn FnMut(&mut Step<'_, B>) -> Result<Tensor> + 'a;

pub(super) struct Session<'a> {
    trainer: Trainer<'a>,
    folder: Option<Folder>,
    progress: Option<Progress>,
    report: Option<MemoryReport>,
    history: History,
    best: Option<Best>,
    /// Where the loader stood after the last whole step.
    position: Position,
    /// Whether the weights are other than that step left them.
    is_torn: bool,
    /// Whether any rank had been interrupted by the end of that step.
    is_interrupted: bool,
    started: Instant,
    saved_at: Instant,
    /// The steps that this run's checkpoint holds.
    saved: Option<usize>,
    /// The buffers that started so, as a mask of `-inf` does, each with such a value.
    not_finite_by_design: HashMap<Parameter, f32>,
}

impl<'a> Session<'a> {
    pub fn start<B: Send + 'static>(trainer: Trainer<'a>, loader: &mut Loader<B>) -> Result<Self> {
        let is_real = trainer.device.kind() != DeviceKind::DryRun;
        let is_first = trainer.group.rank().index() == 0;
        let (folder, checkpoint) = match trainer.folder.as_ref().filter(|_| is_real) {
            Some((path, earlier)) if !is_first => (None, Folder::resumable(path, *earlier)?),
            Some((path, earlier)) => {
                Folder::open(path, *earlier).map(|(folder, earlier)| (Some(folder), earlier))?
            }
            None => (None, None),
        };
        let saved = checkpoint.as_ref().map(Checkpoint::steps);
        let mut history = History { steps: saved.unwrap_or(0), ..History::default() };
        if let Some(checkpoint) = checkpoint {
            let (done, total) = (history.steps, trainer.steps);
            if done > total {
                let reason = format!("it holds {done} steps, and the total asked for is {total}");
                return Err(Error::data(checkpoint.path(), reason));
            }
            checkpoint.restore(&trainer.state)?;
            loader.seek(checkpoint.position());
            (history.first_loss, history.final_loss) = checkpoint.losses().unzip();
        }
        let resumed =
            trainer.folder.as_ref().filter(|_| history.steps > 0).map(|(path, _)| &**path);
        let goal = trainer.goal.clone().filter(|_| is_real);
        let best = goal.map(|goal| Best::new(goal, resumed)).transpose()?;
        let Trainer { group, state, steps, rules, .. } = &trainer;
        if group.rank().count() > 1 {
            loader.shard(group.rank())?;
        }
        let same = (history.steps, steps, rules.accumulate, loader.examples(), loader.position());
        let mut interrupted = [trainer.interrupt.is_raised().into()];
        group.agree("their steps, or the size of their data", same, &mut interrupted)?;
        group.broadcast(state)?;
        let not_finite_by_design =
            not_finite(&trainer.device, state, |it| it.role() == Role::Buffer)
                .map(|found| found.map(|(_, buffer, value)| (buffer.clone(), value)))
                .collect::<Result<_>>()?;

        let mut report = None;
        if let Some((path, title)) = trainer.report.as_ref().filter(|_| is_first) {
            // A path that cannot be written should fail now, and not after the run.
            report
                .insert(MemoryReport::start_after(history.steps, &trainer.device, title.clone()))
                .write(path)?;
        }
        let progress = (is_real && is_first && !trainer.quiet)
            .then(|| Progress::new(&trainer.device, history.steps, trainer.steps));
        let (position, now) = (loader.position(), Instant::now());
        let mut session = Self {
            trainer,
            folder,
            progress,
            report,
            history,
            best,
            position,
            is_torn: false,
            is_interrupted: interrupted[0] > 0.0,
            started: now,
            saved_at: now,
            saved,
            not_finite_by_design,
        };
        if let Some(folder) = &mut session.folder {
            folder.rewind(session.history.steps)?;
            if session.trainer.tensorboard {
                folder.start_events(session.history.steps)?;
            }
        }
        if let Some(steps) = saved {
            session.note(&format!("resuming after step {steps}"));
        }
        Ok(session)
    }

    pub fn run<B: Send + 'static>(
        mut self,
        loader: &mut Loader<B>,
        step: &mut StepFn<'_, B>,
    ) -> Result<History> {
        let waited = loader.waited();
        let outcome = self.take_steps(loader, step);
        self.history.waited_for_data = loader.waited() - waited;
        self.history.best = self.best.as_ref().and_then(|best| best.so_far);
        if let Some(error) = outcome.as_ref().err().filter(|it| !matches!(it, Error::Interrupted)) {
            self.trainer.group.leave(error);
        }
        let report = self.report.take().zip(self.trainer.report.take());
        let written = report.map_or(Ok(()), |(mut report, (path, _))| report.write(&path));
        match outcome.and(written) {
            Ok(()) => Ok(History { elapsed: self.started.elapsed(), ..self.history }),
            Err(cause)
                if matches!(cause, Error::Interrupted | Error::Ranks(_))
                    || cause.is_out_of_memory() =>
            {
                loader.seek(self.position);
                if !self.is_torn {
                    self.save()?;
                }
                // A launcher kills all the ranks once one has failed, so none ends before the save.
                let _ = self.trainer.group.agree("when they stop", (), &mut []);
                if self.trainer.group.rank().index() > 0 {
                    return Err(cause);
                }
                let steps = self.history.steps;
                let folder = self.folder.filter(|_| self.saved == Some(steps));
                let saved = folder.as_ref().map(Folder::checkpoint);
                Err(Error::Stopped { cause: cause.into(), steps, saved })
            }
            // A file that turns out to be damaged can be mended, and the run resumed.
            Err(cause @ Error::Data { .. }) if !self.is_torn => self.save().and(Err(cause)),
            Err(other) => Err(other),
        }
    }

    fn take_steps<B: Send + 'static>(
        &mut self,
        loader: &mut Loader<B>,
        step: &mut StepFn<'_, B>,
    ) -> Result<()> {
        // A kill may have come between a save and the validation of its step.
        let mut has_stalled = self.best.is_some() && self.validate_if_due()?;
        while self.history.steps < self.trainer.steps && !has_stalled {
            // With peers, a rank stops only where they have all agreed to.
            let is_alone = !self.trainer.group.has_peers();
            if self.is_interrupted || is_alone && self.trainer.interrupt.is_raised() {
                return Err(Error::Interrupted);
            }
            self.take_step(loader, step)?;
            self.report.iter_mut().for_each(|report| report.end_step(self.history.final_loss));
            let done = self.history.steps;
            if done == 1 {
                self.folder.iter().try_for_each(Folder::forget_best)?;
            }
            let is_save_due = match self.trainer.save_every {
                Some(every) => done.is_multiple_of(every),
                None => self.saved_at.elapsed() >= SAVE_EVERY,
            };
            // Else a resume after a kill would carry on the run that was to be replaced.
            let replaces = matches!(self.trainer.folder, Some((_, Earlier::Overwrite)));
            if is_save_due || replaces && done == 1 {
                self.save()?;
            }
            has_stalled = self.validate_if_due()?;
        }
        match self.folder {
            Some(_) => self.save()?,
            None => self.check_finite()?,
        }
        if !has_stalled {
            self.validate()?;
        }
        let Trainer { group, state, .. } = &self.trainer;
        let weights = group.has_peers().then(|| checksum(state.weights().map(Parameter::tensor)));
        let what = "their weights: an update of your own must average its gradients";
        group.agree(what, weights.transpose()?, &mut [])
    }

    fn take_step<B: Send + 'static>(
        &mut self,
        loader: &mut Loader<B>,
        step: &mut StepFn<'_, B>,
    ) -> Result<()> {
        let (Trainer { device, group, state, rules, schedule, interrupt, .. }, index) =
            (&self.trainer, self.history.steps);
        let versions = || state.weights().map(Parameter::version).sum::<u64>();
        let (rate_share, before) = (schedule(index), versions());
        let mut context =
            Step { index, rate_share, rules: *rules, group, loader, recorded: Vec::new() };
        // The loss is read only now, so that the whole step is queued before the host waits.
        let ended = device.attempt(|| -> Result<_> {
            group.seed_step(index);
            let mut means = [read(&step(&mut context)?)?.into(), interrupt.is_raised().into()];
            group.agree("the updates that a step makes", index, &mut means)?;
            Ok(means)
        });
        let [loss, interrupted] = ended.inspect_err(|_| self.is_torn = versions() != before)?;
        let buffers: Vec<_> = state.parameters().filter(|it| it.role() == Role::Buffer).collect();
        group.copy_from_first(&buffers).inspect_err(|_| self.is_torn = true)?;
        self.is_interrupted = interrupted > 0.0;
        let loss = loss as f32;
        if !loss.is_finite() {
            return Err(Error::Diverged { what: "the loss".into(), step: index + 1, value: loss });
        }

        let (Step { recorded, .. }, done) = (context, index + 1);
        (self.history.steps, self.position) = (done, loader.position());
        self.history.first_loss.get_or_insert(loss);
        self.history.final_loss = Some(loss);
        self.history.losses.push(loss);
        if let Some(progress) = &mut self.progress {
            progress.update(done, &self.history.losses);
        }

        let mut values = vec![("loss", loss.into()), ("rate_share", (rate_share as f32).into())];
        for (name, value) in &recorded {
            values.push((name, read(value)?.into()));
        }
        let Some(folder) = &mut self.folder else { return Ok(()) };
        let is_round = done.is_multiple_of(MEMORY_EVERY);
        values.extend(is_round.then(|| ("live_bytes", device.memory().live.into())));
        folder.log(done, values)?;
        if is_round { folder.flush() } else { Ok(()) }
    }

    /// Returns whether the run should stop early.
    fn validate_if_due(&mut self) -> Result<bool> {
        let (Trainer { steps, validate_every, patience, .. }, done) =
            (&self.trainer, self.history.steps);
        if !(1..*steps).contains(&done) || !done.is_multiple_of(*validate_every) {
            return Ok(false);
        }
        let allowed = patience.map(|validations| validations.saturating_mul(*validate_every));
        self.validate()?;
        let Some((best, allowed)) = self.best.as_ref().zip(allowed) else { return Ok(false) };
        let mut votes = [(best.steps_since(done) >= allowed).into()];
        self.trainer.group.agree("when they stop early", done, &mut votes)?;
        if votes[0] > 0.0 {
            self.note(&format!("stopping early: {allowed} steps have brought nothing better"));
        }
        Ok(votes[0] > 0.0)
    }

    fn validate(&mut self) -> Result<()> {
        let Some(measure) = &mut self.trainer.validate else { return Ok(()) };
        let generator = self.trainer.device.generator();
        let before = generator.state();
        let measured = no_grad(measure);
        generator.set_state(before);
        self.history.metrics = measured?;

        let History { steps, metrics, .. } = &self.history;
        let shown: String =
            metrics.iter().map(|(name, value)| format!("  {name} {value:.4}")).collect();
        self.note(&format!("step {steps}/{}{shown}", self.trainer.steps));
        if let Some(folder) = &mut self.folder {
            folder
                .log(*steps, metrics.iter().map(|(name, &value)| (&**name, Value::from(value))))?;
            folder.flush()?;
        }
        self.keep_if_best()
    }

    fn keep_if_best(&mut self) -> Result<()> {
        let Some(best) = &self.best else { return Ok(()) };
        let Some(value) = best.improved(&self.history.metrics)? else { return Ok(()) };
        if let Some(folder) = &self.folder {
            best.save(self.state_to_save()?, value, &folder.path)?;
        }
        self.best.iter_mut().for_each(|best| best.so_far = Some((self.history.steps, value)));
        Ok(())
    }

    fn state_to_save(&self) -> Result<State> {
        self.check_finite()?;
        let History { steps, first_loss, final_loss, .. } = self.history;
        let state = self.trainer.state.clone().progress(steps, self.position);
        Ok(first_loss.zip(final_loss).into_iter().fold(state, |it, (a, b)| it.losses(a, b)))
    }

    fn save(&mut self) -> Result<()> {
        let steps = self.history.steps;
        if self.folder.is_none() || self.saved == Some(steps) {
            return Ok(());
        }
        let state = self.state_to_save()?;
        self.folder.iter_mut().try_for_each(|folder| folder.save(&state))?;
        (self.saved, self.saved_at) = (Some(steps), Instant::now());
        Ok(())
    }

    /// An update can ruin the weights a step before the loss shows it, and an optimizer's state or
    /// a buffer with the loss never showing it.
    fn check_finite(&self) -> Result<()> {
        let Trainer { device, state, .. } = &self.trainer;
        for found in not_finite(device, state, |_| true) {
            let (name, parameter, value) = found?;
            if is_worse(value, self.not_finite_by_design.get(parameter).copied()) {
                let what = format!("parameter {name}");
                return Err(Error::Diverged { what, step: self.history.steps, value });
            }
        }
        Ok(())
    }

    fn note(&self, line: &str) {
        self.progress.iter().for_each(|progress| progress.note(line));
    }
}

fn read(value: &Tensor) -> Result<f32> {
    Ok(no_grad(|| value.to_dtype(DType::F32))?.item()?)
}

/// The `chosen` parameters that hold a value that is not finite, with their names and that value.
/// They are searched on the host, since the device may have no room.
fn not_finite<'a>(
    device: &Device,
    state: &'a State,
    chosen: impl Fn(&Parameter) -> bool,
) -> impl Iterator<Item = Result<(String, &'a Parameter, f32)>> {
    let is_real = device.kind() != DeviceKind::DryRun;
    let searched = state.named_parameters().filter(move |(_, it)| is_real && chosen(it));
    searched.filter_map(|(name, parameter)| match parameter.tensor().to_bytes() {
        Ok(bytes) => Some(Ok((name, parameter, least_finite(parameter.dtype(), &bytes)?))),
        Err(error) => Some(Err(error.into())),
    })
}
