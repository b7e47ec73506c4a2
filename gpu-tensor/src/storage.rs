//! Handles on the engine's values, and the one way in which ops make them.

use std::cell::RefCell;
use std::sync::{Arc, OnceLock};

use gpu_alloc::Tag;
use smallvec::SmallVec;

use crate::device::Device;
use crate::dtype::DType;
use crate::engine::{Kernel, Output, Reads, RecipeId, ValueId, Work};
use crate::error::{Result, ensure};
use crate::layout::MAX_RANK;
use crate::parameter::WeakParameter;
use crate::scope;
use crate::tensor::Tensor;

/// One handle on a value, shared by every tensor that views it.
pub(crate) struct Storage {
    pub device: Device,
    pub value: ValueId,
    pub dtype: DType,
    /// The parameter whose value this is, or once was.
    pub owner: OnceLock<WeakParameter>,
    /// For a detached tensor, the handle that it came from. This one is then a lock, which keeps
    /// the value real, so that it never depends on the history that it has left.
    original: Option<Arc<Storage>>,
}

impl Storage {
    /// Takes over a handle that the engine has counted.
    pub fn adopt(device: &Device, value: ValueId, dtype: DType) -> Arc<Self> {
        Arc::new(Self {
            device: device.clone(),
            value,
            dtype,
            owner: OnceLock::new(),
            original: None,
        })
    }

    /// A handle that keeps the value real.
    pub fn detached(self: &Arc<Self>) -> Result<Arc<Self>> {
        let mut engine = self.device.engine();
        engine.realize_locked(self.value)?;
        if self.original.is_some() || !engine.has_recipe(self.value) {
            engine.unlock([self.value]);
            return Ok(Arc::clone(self));
        }
        let (device, original) = (self.device.clone(), Some(Arc::clone(self)));
        Ok(Arc::new(Self {
            device,
            value: self.value,
            dtype: self.dtype,
            owner: OnceLock::new(),
            original,
        }))
    }
}

impl Drop for Storage {
    fn drop(&mut self) {
        let (value, is_lock) = (self.value, self.original.is_some());
        self.device.release(move |engine| match is_lock {
            true => engine.unlock([value]),
            false => engine.release_handle(value),
        });
    }
}

thread_local! {
    /// The recipes that the open [`Op`](crate::Op)s of this thread have leased, innermost last.
    pub(crate) static LEASED: RefCell<Vec<RecipeId>> = const { RefCell::new(Vec::new()) };
}

pub(crate) type Tensors = Vec<Tensor>;

/// Records `work`, and returns its results. Only a map can have run by then.
pub(crate) fn record(
    device: &Device,
    tag: Tag,
    work: Work,
    reads: Reads,
    outputs: &[Output],
) -> Result<Tensors> {
    let leasing = scope::current().leasing == Some(device.identity());
    let mut engine = device.engine();
    let values = LEASED.with_borrow_mut(|leased| {
        let lease = leasing.then_some(leased);
        match work {
            Work::Map(pointwise) => engine.record_map(pointwise, reads, outputs, tag, lease),
            work => Ok(engine.record(work, reads, outputs, tag, lease)),
        }
    })?;
    drop(engine);
    let adopt = |(&value, output): (_, &Output)| {
        Tensor::new(Storage::adopt(device, value, output.dtype), output.layout.clone())
    };
    Ok(values.iter().zip(outputs).map(adopt).collect())
}

impl Kernel {
    /// Runs now, on the device of `inputs`, of which there must be one at least.
    #[track_caller]
    pub fn launch<const N: usize>(
        self,
        name: &'static str,
        inputs: &[&Tensor],
        outputs: [Output; N],
    ) -> Result<[Tensor; N]> {
        let results = self.record(name, inputs, &outputs)?;
        results[0].realize()?;
        Ok(results.try_into().expect("one result for each output"))
    }

    /// Runs now on `base` and then `others`, with an output like `base` that starts as its copy.
    /// If this was the last tensor of `base`, that is its own block.
    #[track_caller]
    pub fn launch_over(
        self,
        name: &'static str,
        base: Tensor,
        others: &[&Tensor],
        output: Output,
    ) -> Result<Tensor> {
        let inputs: SmallVec<[&Tensor; 4]> =
            [&base].into_iter().chain(others.iter().copied()).collect();
        let result = self.starting_from(0).record(name, &inputs, &[output])?.remove(0);
        drop(inputs);
        drop(base);
        result.realize()?;
        Ok(result)
    }

    /// Records it, to run when a result is realized.
    #[track_caller]
    pub fn record(
        self,
        name: &'static str,
        inputs: &[&Tensor],
        outputs: &[Output],
    ) -> Result<Tensors> {
        let device = common_device(name, inputs)?;
        let reads = inputs.iter().map(|input| input.read()).collect();
        record(device, scope::tag(name), Work::Kernel(self), reads, outputs)
    }
}

/// The device that all of `inputs` are on.
#[track_caller]
pub(crate) fn common_device<'a>(name: &'static str, inputs: &[&'a Tensor]) -> Result<&'a Device> {
    ensure!(!inputs.is_empty(), name, "it needs at least one tensor");
    let first = inputs[0].device();
    for other in inputs[1..].iter().map(|input| input.device()) {
        let apart = if other.kind() == first.kind() { ", opened apart" } else { "" };
        ensure!(
            other == first,
            name,
            "the tensors are on different devices: {first} and {other}{apart}"
        );
    }
    Ok(first)
}

/// Checks that a tensor can have `shape`, so that no later arithmetic on it overflows.
#[track_caller]
pub(crate) fn check_shape(name: &'static str, shape: &[usize]) -> Result<()> {
    ensure!(shape.len() <= MAX_RANK, name, "{shape:?} has more than {MAX_RANK} axes");
    let elements = shape.iter().try_fold(1usize, |product, &size| product.checked_mul(size.max(1)));
    ensure!(elements.is_some_and(|count| count < 1 << 58), name, "{shape:?} has too many elements");
    Ok(())
}
