//! A recipe with its flags and its data, ready to be trained or planned.

use std::path::Path;

use clap::{ArgMatches, Args, Command};
use gpu_tensor::{ByteSize, Device, DeviceBuilder, DeviceKind};
use gpu_train::{Checkpoint, Error, Planner, ProcessGroup, Rank, Result};

use crate::failure::Failure;
use crate::flags::{self, FLAGS, RECIPE};
use crate::options::{Options, Settings, parsed};
use crate::recipes::{Input, Recipe};
use crate::run::Run;
use crate::{note, say};

/// The key of the data's fingerprint in a checkpoint's metadata.
const DATA: &str = "data";

pub struct Job<R: Recipe> {
    pub options: Options,
    pub settings: Settings,
    pub input: Input<R::Data>,
    rank: Rank,
    recipe: R,
    flags: String,
}

pub fn command<R: Recipe>() -> Command {
    R::describe(flags::augment::<R>(Options::augment_args(Command::new(R::NAME))))
}

impl<R: Recipe> Job<R> {
    pub fn new(matches: &ArgMatches, rank: Rank, is_plan: bool) -> Result<Self> {
        let options: Options = parsed(matches)?;
        let saved = options.out.as_ref().map(|folder| folder.join(Checkpoint::FILE_NAME));
        let earlier = saved.filter(|path| options.resume && path.exists()).map(Checkpoint::open);
        let earlier = earlier.transpose()?;
        let given = flags::given::<R>(matches);
        let matches = match &earlier {
            Some(checkpoint) => flags::inherited::<R>(checkpoint, given)?,
            None => {
                let defaults =
                    parsed::<R>(matches)?.defaults(|| options.hardware.has_bf16(is_plan));
                let all = defaults.into_iter().map(String::from).chain(given);
                flags::parse::<R>(all).map_err(|error| Error::Usage(error.to_string()))?
            }
        };
        let (mut settings, recipe): (Settings, R) = (parsed(&matches)?, parsed(&matches)?);
        if let Some((decay, steps)) = settings.decay_steps.zip(settings.steps)
            && decay < steps
        {
            let reason = format!("--decay-steps {decay} leaves no learning rate for step {steps}");
            return Err(Error::Usage(reason));
        }

        let (path, mut input) = match &options.data {
            Some(path) => (&**path, recipe.read(path, settings.batch)?),
            None => (Path::new(""), recipe.imagine(settings.batch)?),
        };
        if let Some(earlier) = earlier.filter(|_| options.data.is_some()) {
            recipe.check_resumable(&input.data, &earlier)?;
            if earlier.metadata(DATA) != Some(&input.fingerprint) {
                return Err(Error::data(path, "it is not the data of the run to be resumed"));
            }
        }
        input.largest_batch /= rank.count();
        if input.largest_batch == 0 {
            let reason = format!("it has too few examples for {} ranks", rank.count());
            return Err(Error::data(path, reason));
        }
        if settings.batch > input.largest_batch {
            settings.batch = input.largest_batch;
            note(format_args!("the data fills a batch of only {}", settings.batch));
        }
        let flags = flags::to_text::<R>(&matches);
        Ok(Self { options, settings, input, rank, recipe, flags })
    }

    /// Gives `device` the job's settings.
    pub fn configure(&self, device: DeviceBuilder) -> DeviceBuilder {
        device.seed(self.settings.seed).precision(self.settings.precision)
    }

    pub fn planner(&self, device: DeviceBuilder) -> Result<Planner<'_>> {
        self.planner_with(device, self.settings)
    }

    pub fn planner_with(&self, device: DeviceBuilder, settings: Settings) -> Result<Planner<'_>> {
        let device = self.configure(device).host_budget(self.options.hardware.host_budget()?);
        Ok(Planner::new(device, settings.batch, move |device, batch| {
            let group = ProcessGroup::join(self.rank, device, "")?;
            let run = Run::rehearsal(device, &group, &settings, batch);
            self.recipe.train(&self.input.data, &run).map(drop)
        }))
    }

    /// Returns the result, if this is the rank that shows it.
    pub fn train(self) -> Result<Option<String>, Failure> {
        let Options { hardware, out, .. } = &self.options;
        if self.rank.count() > 1 && out.is_none() {
            let reason = format!(
                "the launcher's {} ranks need --out, the folder where they meet. To run alone, set \
                 RANK=0 WORLD_SIZE=1",
                self.rank.count()
            );
            return Err(Error::Usage(reason).into());
        }
        let builder = hardware.builder();
        let device = match hardware.open(self.configure(hardware.builder_for(self.rank)?)) {
            Ok(device) => device,
            Err(error) => return Err(self.failure(error, builder, None)),
        };
        if out.is_none() {
            note("there is no --out, so nothing will be saved");
        }
        let metadata = [(RECIPE, R::NAME), (FLAGS, &self.flags), (DATA, &self.input.fingerprint)];
        let group = ProcessGroup::join(self.rank, &device, out.clone().unwrap_or_default())?;
        let run = Run::new(&device, &group, &self.settings, &self.options, &metadata, R::MEASURE);
        let outcome = match self.recipe.train(&self.input.data, &run) {
            Ok(outcome) => outcome,
            Err(error) => {
                group.leave(&error);
                let is_cpu = device.kind() == DeviceKind::Cpu;
                let (builder, limit) =
                    (if is_cpu { Device::cpu() } else { builder }, device.memory().limit);
                return Err(self.failure(error, builder, Some(limit)));
            }
        };
        if self.rank.index() > 0 {
            say(format_args!("done, with checksum {}", outcome.checksum()?));
            return Ok(None);
        }
        Ok(Some(outcome.render(&device, self.options.json)?))
    }

    /// Out of memory, adds a search for what fits on `device`. If that was opened, it has its own
    /// `limit`, since the error's may be the host's.
    fn failure(self, error: Error, device: DeviceBuilder, limit: Option<usize>) -> Failure {
        let Some(report) = error.out_of_memory() else { return error.into() };
        let limit = ByteSize(limit.unwrap_or(report.limit));
        Failure::with_advice(error, move || self.planner(device)?.advice(limit))
    }
}
