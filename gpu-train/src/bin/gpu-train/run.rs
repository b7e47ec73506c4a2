//! What a recipe is given to train with: the options, turned into the library's types.

use std::ops::Range;

use gpu_tensor::{DType, Device, DeviceKind, Tensor};
use gpu_train::{
    Earlier, Goal, Interrupt, Loader, ProcessGroup, Result, Sampler, State, Trainer, schedule,
};

use crate::options::{Options, Settings};

const WARM_UP_STEPS: usize = 20;
/// Every step of a recipe has the same shapes, so these reach the peak of any number.
const REHEARSED_STEPS: usize = 3;
/// With a host budget, which values begin a step on the card takes longer to settle.
const REHEARSED_STEPS_WITH_HOST: usize = 6;

pub struct Run<'a> {
    pub device: &'a Device,
    group: &'a ProcessGroup,
    pub settings: &'a Settings,
    pub batch: usize,
    /// A rehearsal has none. It is a run cut down to what decides its memory.
    options: Option<&'a Options>,
    metadata: &'a [(&'a str, &'a str)],
    /// What decides which validation is the best.
    measure: Option<(&'a str, Goal)>,
}

impl<'a> Run<'a> {
    pub fn new(
        device: &'a Device,
        group: &'a ProcessGroup,
        settings: &'a Settings,
        options: &'a Options,
        metadata: &'a [(&'a str, &'a str)],
        measure: (&'a str, Goal),
    ) -> Self {
        Self {
            device,
            group,
            settings,
            batch: settings.batch,
            options: Some(options),
            metadata,
            measure: Some(measure),
        }
    }

    pub fn rehearsal(
        device: &'a Device,
        group: &'a ProcessGroup,
        settings: &'a Settings,
        batch: usize,
    ) -> Self {
        Self { device, group, settings, batch, options: None, metadata: &[], measure: None }
    }

    /// The examples in the batches of all the ranks.
    pub fn joint_batch(&self) -> usize {
        self.batch * self.group.rank().count()
    }

    /// Whether there are values to look at.
    pub fn is_real(&self) -> bool {
        self.device.kind() != DeviceKind::DryRun
    }

    /// How often to repeat something that takes the same memory each time.
    pub fn repeats(&self, count: usize) -> usize {
        match (self.options, self.device.memory().host) {
            (Some(_), _) => count,
            (None, None) => count.min(REHEARSED_STEPS),
            (None, Some(_)) => count.min(REHEARSED_STEPS_WITH_HOST),
        }
    }

    pub fn sampler(&self) -> Sampler {
        Sampler::batches_of(self.batch).shuffle(self.settings.seed).drop_last(true)
    }

    /// A loader of what `collate` makes of the indices of a batch.
    pub fn loader<B: Send + 'static>(
        &self,
        examples: usize,
        collate: impl Fn(Vec<usize>) -> B + Send + Sync + 'static,
    ) -> Result<Loader<B>> {
        let loader = Loader::collating(0..examples, self.sampler(), move |at| Ok(collate(at)))?;
        Ok(loader.prefetch(usize::from(self.is_real())))
    }

    /// The means of measures over `examples`, from their means over each batch.
    pub fn mean_over<const N: usize>(
        &self,
        examples: usize,
        mut measure: impl FnMut(Range<usize>) -> Result<[Tensor; N]>,
    ) -> Result<[f64; N]> {
        let (batches, mut means) = (examples.div_ceil(self.batch), [0.0; N]);
        // The last batches, since the very last may have a shape of its own.
        for start in (batches - self.repeats(batches)..batches).map(|index| index * self.batch) {
            let batch = start..examples.min(start + self.batch);
            let weight = batch.len() as f64 / examples as f64;
            for (mean, value) in means.iter_mut().zip(measure(batch)?) {
                *mean += weight * f64::from(value.to_dtype(DType::F32)?.item::<f32>()?);
            }
        }
        Ok(means)
    }

    /// A trainer with all that the options ask for, and `validate` as its measure.
    pub fn trainer<'t>(
        &self,
        state: State,
        default_steps: usize,
        validate: impl FnMut() -> Result<gpu_train::Metrics> + 't,
    ) -> Trainer<'t> {
        let Settings { steps, decay_steps, accumulate, clip, .. } = *self.settings;
        let steps = steps.or(decay_steps).unwrap_or(default_steps);
        // So a short run is the start of the default one, and resumes to the same bits.
        let end = decay_steps.unwrap_or(steps.max(default_steps));
        let state =
            self.metadata.iter().fold(state, |state, &(key, text)| state.metadata(key, text));
        let every = self.options.and_then(|options| options.validate_every).unwrap_or(0);
        let mut trainer = Trainer::new(self.device, state, self.repeats(steps))
            .schedule(schedule::cosine(WARM_UP_STEPS.min(end / 2), end))
            .accumulate(accumulate)
            .parallel(self.group)
            .validate(every, validate);
        if let Some(max_norm) = clip {
            trainer = trainer.clip(max_norm);
        }
        if let Some(Options { report: Some(path), data: Some(data), .. }) = self.options {
            let name = data.file_name().unwrap_or(data.as_os_str());
            trainer = trainer.report(path, format!("Training on {}", name.display()));
        }
        if let Some((options, (metric, goal))) = self.options.zip(self.measure) {
            if options.keep_best || options.patience.is_some() {
                trainer = trainer.keep_best(metric, goal);
            }
            trainer = options.patience.into_iter().fold(trainer, Trainer::stop_early);
            // If signals cannot be caught, they end the process, which the last checkpoint survives.
            trainer = trainer.stop_on(&Interrupt::on_signals().unwrap_or_default());
        }
        let Some(options @ Options { out: Some(folder), .. }) = self.options else {
            return trainer;
        };
        let earlier = match (options.resume, options.overwrite) {
            (true, _) => Earlier::Resume,
            (_, true) => Earlier::Overwrite,
            _ => Earlier::Refuse,
        };
        if let Some(steps) = options.save_every {
            trainer = trainer.save_every(steps);
        }
        trainer.folder(folder, earlier).tensorboard(options.tensorboard)
    }
}
