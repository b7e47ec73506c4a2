//! Changing several parameters in place, all of them or none.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use parking_lot::MutexGuard;
use smallvec::SmallVec;

use super::parameter::State;
use super::{Parameter, Role, Storage, Tensor, check_bytes, common_device};
use crate::base::confine::confine;
use crate::base::{DType, Error, Layout, Result, Scalar, broadcast_shapes, ensure};
use crate::device::Device;
use crate::engine::{NewBytes, Pointwise, PreparedWrites, Reads, ValueId, Write};
use crate::formula::{Formula, formula};

/// New values for some parameters, to be written in place.
///
/// Every value is computed from the parameters as they were before the update, and every tensor
/// that exists keeps its value. [`Update::commit`] writes all of them or, on an error, none.
/// Only the driver can fail it half way, and then the [device is lost](Error::DeviceLost).
#[derive(Default)]
#[must_use = "an update does nothing until it is committed"]
pub struct Update<'a> {
    entries: Vec<Entry<'a>>,
}

struct Entry<'a> {
    targets: SmallVec<[Parameter; 4]>,
    /// Where the targets were when the entry was checked.
    device: Device,
    contents: Contents<'a>,
}

enum Contents<'a> {
    /// The formula reads the targets, then the tensors.
    Formula(Pointwise, Vec<Tensor>),
    Bytes(Cow<'a, [u8]>),
    Deferred(&'a dyn Deferred),
}

/// A reader of bytes, whatever its type of error.
trait Deferred: Sync {
    fn read_again(&self) -> Result<Vec<u8>, String>;
}

impl<E: fmt::Display, F: Fn() -> Result<Vec<u8>, E> + Sync> Deferred for F {
    fn read_again(&self) -> Result<Vec<u8>, String> {
        confine(|| self().map_err(|error| error.to_string()))?
    }
}

impl<'a> Update<'a> {
    /// An update that changes nothing yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets `target` to `value`, which is broadcast and converted to suit it.
    #[track_caller]
    pub fn assign(&mut self, target: &Parameter, value: Tensor) -> Result<()> {
        let value = value.untracked().to_dtype(target.dtype())?;
        self.apply(formula!(|_old, new| new), &[target], vec![value], &[])
    }

    /// Sets `targets`, which have one shape, to the outputs of `formula`, in one pass. Its inputs
    /// are the targets and then `inputs`, which are broadcast to that shape.
    ///
    /// Nothing is allocated if the inputs are realized or can be inlined, and nothing else holds the
    /// targets. An input may read the target of a *later* entry at no cost; reading that of an
    /// earlier one, or another element of its own, takes a copy.
    #[track_caller]
    pub fn apply(
        &mut self,
        formula: &Formula,
        targets: &[&Parameter],
        inputs: Vec<Tensor>,
        scalars: &[Scalar],
    ) -> Result<()> {
        let name = "Update::apply";
        let (outputs, written) = (formula.outputs(), targets.len());
        ensure!(
            outputs == written,
            name,
            "the formula has {outputs} outputs for {written} targets"
        );
        let values: SmallVec<[Tensor; 4]> = targets.iter().map(|target| target.tensor()).collect();
        let operands: SmallVec<[&Tensor; 8]> = values.iter().chain(&inputs).collect();
        let (pointwise, _) = formula.bind(name, &operands, scalars)?;
        let (first, shape) = (targets[0], values[0].shape());
        for (index, operand) in operands.iter().enumerate() {
            let (other, here, there) = (operand.shape(), values[0].device(), operand.device());
            let fits = other == shape
                || index >= written
                    && broadcast_shapes(other, shape).is_some_and(|both| *both == *shape);
            ensure!(fits, name, "{first} has the shape {shape:?}, but is updated from {other:?}");
            ensure!(
                here == there,
                name,
                "{first} is on {here}, but is updated from a tensor on another device, {there}"
            );
        }
        let device = common_device(name, &operands)?.clone();
        let inputs =
            inputs.iter().map(|input| input.with_layout(input.layout.broadcast(shape))).collect();
        let targets = targets.iter().map(|&target| target.clone()).collect();
        self.entries.push(Entry {
            targets,
            device,
            contents: Contents::Formula(pointwise, inputs),
        });
        Ok(())
    }

    /// Sets `target` from little-endian elements of its own type, in row-major order, with no
    /// second copy on the device.
    #[track_caller]
    pub fn upload(&mut self, target: &Parameter, bytes: impl Into<Cow<'a, [u8]>>) -> Result<()> {
        let value = target.tensor();
        let bytes = as_stored(target, value.dtype(), &value.layout, bytes.into())?;
        self.push_bytes(target, Contents::Bytes(bytes));
        Ok(())
    }

    /// [`Update::upload`] for more than the host can hold at once. `read` is called now, so that bad
    /// bytes change nothing, and again when they are written. If it fails only then, or uses a tensor,
    /// the [device is lost](Error::DeviceLost).
    #[track_caller]
    pub fn upload_with<E: From<Error> + fmt::Display>(
        &mut self,
        target: &Parameter,
        read: &'a (impl Fn() -> Result<Vec<u8>, E> + Sync),
    ) -> Result<(), E> {
        check_fits(target, target.dtype(), &target.tensor().layout, &read()?)?;
        self.push_bytes(target, Contents::Deferred(read));
        Ok(())
    }

    fn push_bytes(&mut self, target: &Parameter, contents: Contents<'a>) {
        let targets = [target.clone()].into_iter().collect();
        self.entries.push(Entry { targets, device: target.device(), contents });
    }

    /// Writes everything. After an op has met [bad data](crate::Error::BadData), and until that
    /// error has been returned, it writes nothing.
    #[track_caller]
    pub fn commit(mut self) -> Result<()> {
        let mut parameters: Vec<Parameter> =
            self.entries.iter().flat_map(|entry| &entry.targets).cloned().collect();
        parameters.sort_by_key(Parameter::identity);
        for pair in parameters.windows(2) {
            ensure!(pair[0] != pair[1], "Update::commit", "{} is written twice", pair[0]);
        }
        let mut locked = Locked {
            states: parameters.iter().map(Parameter::state).collect(),
            parameters: &parameters,
        };
        let mut devices: Vec<Device> = Vec::new();
        for Entry { targets, device, .. } in &self.entries {
            for target in targets {
                ensure!(
                    locked.value(target).device() == device,
                    "Update::commit",
                    "{target} has moved to another device"
                );
                if target.role() == Role::Buffer {
                    super::attempt::note_write(target, locked.value(target));
                }
            }
            if !devices.contains(device) {
                devices.push(device.clone());
            }
        }

        let writes = self.take_writes(&locked);
        let mut prepared: Vec<(&Device, PreparedWrites<'_>)> = Vec::new();
        let mut writes: Vec<_> = writes.into_iter().map(Some).collect();
        let mut failure = None;
        for device in &devices {
            let own =
                writes.iter_mut().filter_map(|write| write.take_if(|(home, _)| *home == device));
            let own = own.map(|(_, write)| write).collect();
            // Even after a failure, since preparing is what releases the inputs.
            match device.engine().prepare_writes(own, &locked.aliased(device)) {
                Ok(writes) => prepared.push((device, writes)),
                Err(error) => failure = failure.or(Some(error)),
            }
        }
        let is_prepared = failure.is_none();
        for (device, writes) in prepared {
            if failure.is_some() {
                device.engine().abandon_writes(writes);
                continue;
            }
            let committed = device.engine().commit_writes(writes);
            match committed {
                Ok(copies) => {
                    failure = locked.advance(device, |value| copies.get(&value).copied()).err()
                }
                Err(error) => failure = Some(error),
            }
        }
        match failure {
            // Old values are overwritten by now, so there is no way back, and nobody may read on.
            Some(cause) if is_prepared => {
                let lost = Error::DeviceLost(cause.into());
                devices.iter().for_each(|device| device.engine().lose(lost.clone()));
                Err(lost)
            }
            failure => failure.map_or(Ok(()), Err),
        }
    }

    /// Trades the input tensors for bare handles, so that the engine sees which of them the user
    /// still holds.
    fn take_writes(&mut self, locked: &Locked<'_>) -> Vec<(&Device, Write<'_>)> {
        let writes = self.entries.iter_mut().map(|Entry { targets, device, contents }| {
            let values = || targets.iter().map(|target| locked.value(target));
            let source = match contents {
                Contents::Bytes(bytes) => {
                    let bytes: &[u8] = bytes;
                    NewBytes::Host(Box::new(move || Ok(bytes.into())))
                }
                &mut Contents::Deferred(source) => {
                    let (target, value) = (&targets[0], locked.value(&targets[0]));
                    let (dtype, layout) = (value.dtype(), value.layout.clone());
                    NewBytes::Host(Box::new(move || {
                        let bytes =
                            source.read_again().map_err(|reason| Error::invalid(UPLOAD, reason))?;
                        as_stored(target, dtype, &layout, bytes.into())
                    }))
                }
                Contents::Formula(pointwise, inputs) => {
                    let inputs = std::mem::take(inputs);
                    let read = |tensor: &Tensor| tensor.read().owned();
                    let reads: Reads = values().map(read).chain(inputs.iter().map(read)).collect();
                    let mut engine = device.engine();
                    reads
                        .iter()
                        .filter_map(|read| read.value)
                        .for_each(|value| engine.add_handle(value));
                    drop(engine);
                    NewBytes::Formula(pointwise.clone(), reads)
                }
            };
            let targets =
                values().map(|value| (value.storage.value, value.layout.clone())).collect();
            (&*device, Write { targets, source })
        });
        writes.collect()
    }
}

const UPLOAD: &str = "Update::upload";

#[track_caller]
fn check_fits(target: &Parameter, dtype: DType, layout: &Layout, bytes: &[u8]) -> Result<()> {
    let (needed, given) = (layout.len() * dtype.size(), bytes.len());
    ensure!(needed == given, UPLOAD, "{target} takes {needed} bytes, but there are {given}");
    check_bytes(UPLOAD, bytes, dtype)
}

/// Elements in row-major order, as `layout` has them in memory.
#[track_caller]
fn as_stored<'a>(
    target: &Parameter,
    dtype: DType,
    layout: &Layout,
    bytes: Cow<'a, [u8]>,
) -> Result<Cow<'a, [u8]>> {
    check_fits(target, dtype, layout, &bytes)?;
    if layout.is_contiguous() {
        return Ok(bytes);
    }
    let (mut nested, size) = (vec![0; bytes.len()], dtype.size());
    for (element, offset) in bytes.chunks_exact(size).zip(layout.offsets()) {
        nested[offset * size..][..size].copy_from_slice(element);
    }
    Ok(nested.into())
}

/// The targets of an update, which no other thread can read or write meanwhile.
struct Locked<'a> {
    /// Sorted by identity.
    parameters: &'a [Parameter],
    states: Vec<MutexGuard<'a, State>>,
}

impl Locked<'_> {
    fn value(&self, parameter: &Parameter) -> &Tensor {
        &self.states
            [self.parameters.partition_point(|other| other.identity() < parameter.identity())]
        .value
    }

    /// The targets on `device` that some tensor shares.
    fn aliased(&self, device: &Device) -> Vec<ValueId> {
        let storages = self.states.iter().map(|state| &state.value.storage);
        let shared =
            storages.filter(|storage| storage.device == *device && Arc::strong_count(storage) > 1);
        shared.map(|storage| storage.value).collect()
    }

    /// Notes that the targets on `device` were written, some of them into a copy.
    fn advance(
        &mut self,
        device: &Device,
        copy_of: impl Fn(ValueId) -> Option<ValueId>,
    ) -> Result<()> {
        let mut stepped = false;
        for (parameter, state) in self.parameters.iter().zip(&mut self.states) {
            if state.value.device() != device {
                continue;
            }
            stepped |= parameter.role() == Role::Weight;
            state.version += 1;
            if let Some(copy) = copy_of(state.value.storage.value) {
                let layout: Layout = state.value.layout.clone();
                state.value =
                    Tensor::new(Storage::adopt(device, copy, state.value.dtype()), layout);
                parameter.claim(&state.value);
            }
        }
        if stepped { device.engine().end_step() } else { Ok(()) }
    }
}
