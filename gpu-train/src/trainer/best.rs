//! The best validation so far. Its checkpoint is also what remembers it over a resume.

use std::path::Path;

use super::Metrics;
use crate::checkpoint::{Checkpoint, State};
use crate::error::{Error, Result};

pub(super) const FILE_NAME: &str = "best.safetensors";

/// Which way a metric is better.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Goal {
    /// As for a loss.
    Lowest,
    /// As for an accuracy.
    Highest,
}

pub(super) struct Best {
    metric: String,
    goal: Goal,
    /// Its step and its value.
    pub so_far: Option<(usize, f64)>,
}

impl Best {
    /// Carries on from the folder of a run that is `resumed`.
    pub fn new((metric, goal): (String, Goal), resumed: Option<&Path>) -> Result<Self> {
        let file = resumed.map(|folder| folder.join(FILE_NAME)).filter(|file| file.exists());
        let earlier = file.map(Checkpoint::open).transpose()?;
        let so_far = earlier.and_then(|it| Some((it.steps(), it.best(&metric)?)));
        Ok(Self { metric, goal, so_far })
    }

    /// The value in `metrics`, if it is the best yet.
    pub fn improved(&self, metrics: &Metrics) -> Result<Option<f64>> {
        let Some(&value) = metrics.get(&self.metric) else {
            let (wanted, given) = (&self.metric, metrics.keys());
            return Err(Error::Usage(format!("the validation gives {given:?}, and no {wanted:?}")));
        };
        let is_better =
            |(_, best)| if self.goal == Goal::Lowest { value < best } else { value > best };
        Ok(Some(value).filter(|value| value.is_finite() && self.so_far.is_none_or(is_better)))
    }

    pub fn save(&self, state: State, value: f64, folder: &Path) -> Result<()> {
        state.best(&self.metric, value).save(folder.join(FILE_NAME))
    }

    /// After a kill the best can be from a step that is yet to be taken again.
    pub fn steps_since(&self, step: usize) -> usize {
        step.saturating_sub(self.so_far.map_or(0, |(best, _)| best))
    }
}
