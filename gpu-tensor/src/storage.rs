//! Handles on the engine's values, and the one way in which ops make them.

use std::borrow::Borrow;
use std::cell::RefCell;
use std::sync::{Arc, OnceLock};

use gpu_alloc::Tag;
use smallvec::SmallVec;

use crate::device::Device;
use crate::dtype::DType;
use crate::engine::{Engine, Keep, Kernel, Links, Output, Read, RecipeId, ValueId, ValueIds, Work};
use crate::error::{Result, ensure};
use crate::layout::{Layout, MAX_RANK};
use crate::parameter::WeakParameter;
use crate::scope::{self, Leasing};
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
        if !engine.detach(self.value)? || self.original.is_some() {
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

    /// A handle on the same value that does not keep it real.
    pub fn unlocked(self: &Arc<Self>) -> Arc<Self> {
        Arc::clone(self.original.as_ref().unwrap_or(self))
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

pub(crate) type Tensors = SmallVec<[Tensor; 1]>;

/// Records `work`, and returns its values with a handle each, for [`Tensor::adopt`].
///
/// A map stays lazy if it can, and a kernel that starts from an input waits to be realized. The
/// rest run now.
pub(crate) fn record(
    device: &Device,
    tag: Tag,
    work: Work,
    reads: impl Iterator<Item = Read<impl Borrow<Layout>>>,
    outputs: &[Output],
) -> Result<ValueIds> {
    let mut engine = device.engine();
    let reads = engine.link(reads);
    submit(&mut engine, device, tag, work, reads, outputs)
}

/// The rest of [`record`], of which there need be only one copy.
fn submit(
    engine: &mut Engine,
    device: &Device,
    tag: Tag,
    work: Work,
    reads: Links,
    outputs: &[Output],
) -> Result<ValueIds> {
    LEASED.with_borrow_mut(|leased| {
        let keep = match scope::current().leasing {
            Leasing::Op(identity) if identity == device.identity() => Keep::Leased(leased),
            Leasing::Provisional => Keep::Provisionally,
            _ => Keep::Not,
        };
        let waits = matches!(&work, Work::Kernel(kernel) if kernel.has_base());
        let values = match work {
            Work::Map(pointwise) => {
                return engine.record_map(pointwise, reads, outputs, tag, keep);
            }
            work => engine.record(work, reads, outputs, tag, keep),
        };
        if waits { Ok(values) } else { engine.realize_new(values) }
    })
}

impl Tensor {
    /// Takes over a handle that the engine has counted.
    pub(crate) fn adopt(device: &Device, value: ValueId, dtype: DType, layout: Layout) -> Self {
        Self::new(Storage::adopt(device, value, dtype), layout)
    }

    /// The same for several values that are alike.
    pub(crate) fn adopt_all(
        device: &Device,
        values: &[ValueId],
        dtype: DType,
        layout: &Layout,
    ) -> Tensors {
        let adopt = |&value| Self::adopt(device, value, dtype, layout.clone());
        match values {
            [only] => Tensors::from_buf([adopt(only)]),
            _ => Tensors::from_vec(values.iter().map(adopt).collect()),
        }
    }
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
        let (values, device) = (self.record(name, inputs, &outputs)?, inputs[0].device());
        Ok(std::array::from_fn(|index| {
            let Output { dtype, layout } = &outputs[index];
            Tensor::adopt(device, values[index], *dtype, layout.clone())
        }))
    }

    /// [`Self::launch`] for any number of outputs.
    #[track_caller]
    pub fn launch_all(
        self,
        name: &'static str,
        inputs: &[&Tensor],
        outputs: &[Output],
    ) -> Result<Tensors> {
        let (values, device) = (self.record(name, inputs, outputs)?, inputs[0].device());
        let adopt = |(value, Output { dtype, layout }): (_, &Output)| {
            Tensor::adopt(device, value, *dtype, layout.clone())
        };
        Ok(values.into_iter().zip(outputs).map(adopt).collect())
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
        let [result] = self.with_base().launch(name, &inputs, [output])?;
        drop(inputs);
        drop(base);
        result.realize()?;
        Ok(result)
    }

    #[track_caller]
    fn record(
        self,
        name: &'static str,
        inputs: &[&Tensor],
        outputs: &[Output],
    ) -> Result<ValueIds> {
        let (device, reads) =
            (common_device(name, inputs)?, inputs.iter().map(|input| input.read()));
        record(device, scope::tag(name), Work::Kernel(self), reads, outputs)
    }
}

/// The device that all of `inputs` are on.
#[track_caller]
pub(crate) fn common_device<'a>(name: &'static str, inputs: &[&'a Tensor]) -> Result<&'a Device> {
    ensure!(!inputs.is_empty(), name, "it needs at least one tensor");
    let first = inputs[0].device();
    for other in inputs[1..].iter().map(|input| input.device()) {
        ensure!(
            other == first,
            name,
            "the tensors are on different devices: {first} and {other}{}",
            if other.kind() == first.kind() { ", opened apart" } else { "" }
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
