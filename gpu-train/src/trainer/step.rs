//! What a step can ask of the loop.

use gpu_nn::{Optimizer, clip_grad_norm};
use gpu_tensor::{Backward, Gradients, Tensor};

use crate::data::Loader;
use crate::error::Result;
use crate::parallel::ProcessGroup;

/// How every update is made.
#[derive(Clone, Copy)]
pub(super) struct Rules {
    pub accumulate: usize,
    pub max_norm: Option<f64>,
}

/// One step of a [`Trainer`](super::Trainer), over batches of type `B`.
pub struct Step<'a, B> {
    pub(super) index: usize,
    pub(super) rate_share: f64,
    pub(super) rules: Rules,
    pub(super) group: &'a ProcessGroup,
    pub(super) loader: &'a mut Loader<B>,
    pub(super) recorded: Vec<(String, Tensor)>,
}

impl<B: Send + 'static> Step<'_, B> {
    /// Which step this is, from 0.
    pub fn index(&self) -> usize {
        self.index
    }

    /// The schedule's share of the learning rate, for an update that you make yourself.
    pub fn rate_share(&self) -> f64 {
        self.rate_share
    }

    /// The next batch, for an update that you make yourself.
    pub fn batch(&mut self) -> Result<B> {
        self.loader.next_batch()
    }

    /// [`Loader::batch_weight`], for an update that you make yourself among several ranks. Such a one
    /// must also [average](ProcessGroup::average) its gradients.
    pub fn batch_weight(&self) -> f64 {
        self.loader.batch_weight()
    }

    /// Updates the parameters of `optimizer`, and no others, to lower `loss`. It takes the mean over
    /// as many batches as are accumulated, clips, and follows the schedule. Returns that mean loss.
    ///
    /// Among several ranks, it averages their gradients before it clips. The loss that it returns is
    /// this rank's, times its [weight](Self::batch_weight).
    #[track_caller]
    pub fn update(
        &mut self,
        optimizer: &mut (impl Optimizer + ?Sized),
        mut loss: impl FnMut(B) -> gpu_tensor::Result<Tensor>,
    ) -> Result<Tensor> {
        let Rules { accumulate, max_norm } = self.rules;
        // One batch's gradients can stay lazy, and so be computed inside the update.
        let onto = (accumulate > 1).then(Gradients::new);
        let (mut mean, mut gradients) = self.differentiate(optimizer, &mut loss, onto)?;
        for _ in 1..accumulate {
            let (next, sums) = self.differentiate(optimizer, &mut loss, Some(gradients))?;
            (mean, gradients) = ((mean + next)?.detach()?, sums);
        }
        if accumulate > 1 {
            mean = (mean / accumulate as f64)?.detach()?;
            gradients.scale(1.0 / accumulate as f64)?;
        }
        let weights = optimizer.groups().iter().flat_map(|group| &group.parameters);
        let mut gradients = self.group.average(gradients, weights)?;
        if let Some(max_norm) = max_norm {
            clip_grad_norm(&mut gradients, max_norm)?;
        }
        self.apply(optimizer, gradients)?;
        Ok(mean)
    }

    /// Adds a tensor of one element to this step's line of the metrics file.
    #[track_caller]
    pub fn record(&mut self, name: &str, value: &Tensor) -> Result<()> {
        self.recorded.push((name.into(), value.detach()?));
        Ok(())
    }

    #[track_caller]
    fn differentiate(
        &mut self,
        optimizer: &(impl Optimizer + ?Sized),
        loss: &mut impl FnMut(B) -> gpu_tensor::Result<Tensor>,
        onto: Option<Gradients>,
    ) -> Result<(Tensor, Gradients)> {
        let mut loss = loss(self.batch()?)?;
        if self.batch_weight() != 1.0 {
            loss = (loss * self.batch_weight())?;
        }
        let weights = optimizer.groups().iter().flat_map(|group| &group.parameters);
        let mut pass = Backward::of(&loss).wanting(weights);
        if let Some(gradients) = onto {
            pass = pass.onto(gradients);
        }
        Ok((loss.detach()?, pass.run()?))
    }

    /// The rates are put back afterwards, so the schedule has no state to save.
    #[track_caller]
    fn apply(&self, optimizer: &mut (impl Optimizer + ?Sized), gradients: Gradients) -> Result<()> {
        let rates: Vec<_> = optimizer.groups().iter().map(|group| group.learning_rate).collect();
        for (group, rate) in rates.iter().enumerate() {
            optimizer.set_group_learning_rate(group, rate * self.rate_share)?;
        }
        let stepped = optimizer.step(gradients);
        for (group, &rate) in rates.iter().enumerate() {
            optimizer.set_group_learning_rate(group, rate)?;
        }
        Ok(stepped?)
    }
}
