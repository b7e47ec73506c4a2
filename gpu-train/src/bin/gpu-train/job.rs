//! A recipe with its flags and its data, ready to be trained or planned.

use clap::parser::ValueSource;
use clap::{ArgMatches, Args, Command};
use gpu_tensor::{ByteSize, Device, DeviceBuilder, DeviceKind};
use gpu_train::{Checkpoint, Error, Planner, ProcessGroup, Rank, Result};

use crate::failure::Failure;
use crate::options::{Options, Settings, parsed};
use crate::recipes::{Input, Recipe};
use crate::run::Run;
use crate::{note, say};

/// The keys of a checkpoint's metadata that every recipe has.
pub const RECIPE: &str = "recipe";
/// Each as `--flag=value`, with spaces between.
const FLAGS: &str = "flags";
const DATA: &str = "data";

pub struct Job<R: Recipe> {
    pub options: Options,
    pub settings: Settings,
    pub input: Input<R::Data>,
    rank: Rank,
    recipe: R,
    flags: String,
}

/// The flags that a checkpoint keeps, with this recipe's defaults.
fn with_kept_flags<R: Recipe>(command: Command) -> Command {
    R::augment_args(Settings::augment_args(command))
        .mut_arg("batch", |batch| batch.default_value(R::BATCH))
        .mut_arg("learning_rate", |rate| rate.default_value(R::LEARNING_RATE))
}

pub fn command<R: Recipe>() -> Command {
    with_kept_flags::<R>(Options::augment_args(Command::new(R::NAME)))
}

/// The kept flags that have a value from a source that is `wanted`.
fn flags<R: Recipe>(matches: &ArgMatches, wanted: fn(ValueSource) -> bool) -> Vec<String> {
    let kept = with_kept_flags::<R>(Command::new(R::NAME));
    let flags = kept.get_arguments().filter_map(|flag| {
        let id = flag.get_id().as_str();
        matches.value_source(id).filter(|&source| wanted(source))?;
        let value = matches.get_raw(id)?.next()?.to_string_lossy();
        Some(format!("--{}={}", flag.get_long()?, value.trim()))
    });
    flags.collect()
}

/// The flags of a checkpoint, overruled by those that are `given`.
pub fn inherited<R: Recipe>(checkpoint: &Checkpoint, given: &[String]) -> Result<ArgMatches> {
    let saved = checkpoint.metadata(FLAGS).filter(|_| checkpoint.metadata(RECIPE) == Some(R::NAME));
    let other = || Error::data(checkpoint.path(), format!("it is not from the {} recipe", R::NAME));
    let saved = R::FORMER_DEFAULTS.iter().copied().chain(saved.ok_or_else(other)?.split(' '));
    let all = saved.chain(given.iter().map(String::as_str));
    let command = Command::new(R::NAME).no_binary_name(true).args_override_self(true);
    with_kept_flags::<R>(command).try_get_matches_from(all).map_err(|error| {
        Error::data(checkpoint.path(), format!("its flags cannot be used: {}", error.kind()))
    })
}

impl<R: Recipe> Job<R> {
    pub fn new(matches: &ArgMatches, rank: Rank) -> Result<Self> {
        let options: Options = parsed(matches)?;
        let saved = options.out.as_ref().map(|folder| folder.join(Checkpoint::FILE_NAME));
        let earlier = saved.filter(|path| options.resume && path.exists()).map(Checkpoint::open);
        let earlier = earlier.transpose()?;
        let given = flags::<R>(matches, |source| source == ValueSource::CommandLine);
        let matches = match &earlier {
            Some(checkpoint) => inherited::<R>(checkpoint, &given)?,
            None => matches.clone(),
        };
        let (mut settings, recipe): (Settings, R) = (parsed(&matches)?, parsed(&matches)?);
        if let Some((decay, steps)) = settings.decay_steps.zip(settings.steps)
            && decay < steps
        {
            let reason = format!("--decay-steps {decay} leaves no learning rate for step {steps}");
            return Err(Error::Usage(reason));
        }

        let mut input = recipe.read(&options.data, settings.batch)?;
        if earlier.is_some_and(|earlier| earlier.metadata(DATA) != Some(&input.fingerprint)) {
            return Err(Error::data(&options.data, "it is not the data of the run to be resumed"));
        }
        input.largest_batch /= rank.count();
        if input.largest_batch == 0 {
            let reason = format!("it has too few examples for {} ranks", rank.count());
            return Err(Error::data(&options.data, reason));
        }
        if settings.batch > input.largest_batch {
            settings.batch = input.largest_batch;
            note(format_args!("the data fills a batch of only {}", settings.batch));
        }
        let flags = flags::<R>(&matches, |_| true).join(" ");
        Ok(Self { options, settings, input, rank, recipe, flags })
    }

    /// Gives `device` the job's settings.
    pub fn configure(&self, device: DeviceBuilder) -> DeviceBuilder {
        device.seed(self.settings.seed).precision(self.settings.precision)
    }

    pub fn planner(&self, device: DeviceBuilder) -> Result<Planner<'_>> {
        let device = self.configure(device).host_budget(self.options.hardware.host_budget()?);
        Ok(Planner::new(device, self.settings.batch, |device, batch| {
            let group = ProcessGroup::join(self.rank, device, "")?;
            let run = Run::rehearsal(device, &group, &self.settings, batch);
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
        let run = Run::new(&device, &group, &self.settings, &self.options, &metadata);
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
