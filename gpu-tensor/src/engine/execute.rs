//! Running one recipe whose inputs have their bytes.
//!
//! Allocating an output can evict or move any other block. So the inputs are locked and fetched first, then
//! everything is allocated, and only then are addresses taken.

use gpu_alloc::{Block, Hold, Purpose, Tag};

use super::cost::REBUILD_OVERHEAD;
use super::fuse::Fusion;
use super::graph::ValueIds;
use super::spill::{Room, Traffic};
use super::{Engine, Invocation, Read, RecipeId, ValueId, Work};
use crate::backend::{Check, Map, RawTensor, Reduce};
use crate::base::{DType, Layout, Result};
use crate::primitives::Launch;

/// The recipe that is about to run.
#[derive(Default)]
pub(super) struct NextRun {
    /// Empty unless the recipe is pointwise.
    fusion: Fusion,
    /// The values that it reads.
    pub inputs: Vec<ValueId>,
    destinations: Vec<Destination>,
    /// Its inputs, then its outputs.
    operands: Vec<RawTensor>,
}

/// Where an output of a running recipe goes.
enum Destination {
    New(Room),
    /// Into the block of an input that nothing else can read.
    Reused(ValueId),
    /// Over its own bytes, which are still there from an earlier run but could be evicted.
    Existing(ValueId),
    /// Into a block that is then freed, since its own bytes are locked. A kernel may keep partial
    /// sums in its outputs, or fail half way, and nobody must see that.
    Discarded(Room),
}

impl Engine {
    /// Makes a recipe the next to run.
    pub(super) fn prepare_run(&self, id: RecipeId, run: &mut NextRun) {
        let (recipe, NextRun { fusion, inputs, .. }) = (&self.recipes[id], run);
        inputs.clear();
        if let Some(pointwise) = recipe.work.pointwise() {
            let dtypes = recipe.results.iter().map(|result| result.dtype);
            self.fuse(fusion, Some(id), pointwise, &self.reads_of(recipe), dtypes);
            inputs.extend(fusion.leaves.iter().filter_map(|leaf| leaf.read.value));
        } else {
            fusion.clear();
            inputs.extend(recipe.inputs());
        }
    }

    /// Runs the recipe of `run` for its output `wanted`. On an error no value
    /// has changed.
    pub(super) fn execute(
        &mut self,
        id: RecipeId,
        wanted: ValueId,
        run: &mut NextRun,
    ) -> Result<()> {
        let resident = self.recipes[id].outputs().filter(|&id| self.values[id].is_on_card());
        run.inputs.extend(resident);
        run.inputs.iter().for_each(|&id| self.values[id].locks += 1);
        self.set_running(&run.inputs);
        let result = self.execute_locked(id, self.values[wanted].tag, run);
        self.set_running(&[]);
        run.destinations.clear();
        self.unlock(run.inputs.drain(..));
        result
    }

    fn execute_locked(&mut self, id: RecipeId, tag: Tag, run: &mut NextRun) -> Result<()> {
        let NextRun { fusion, inputs: locked, destinations, operands } = run;
        let is_generated = self.recipes[id].work.pointwise().is_some();
        let traffic = self.is_any_spilled(locked).then(|| self.traffic_of_run(id, fusion, locked));
        traffic.iter().try_for_each(|traffic| self.fetch_inputs(traffic, is_generated))?;
        let new = |engine: &mut Self, bytes| match is_generated {
            true => engine.allocate_anywhere(bytes, tag),
            false => engine.allocate(bytes, tag).map(Room::Card),
        };
        for index in 0..self.recipes[id].results.len() {
            let result = self.recipes[id].results[index];
            let (value, bytes) = (result.value, self.bytes_of(&result));
            let taken = |input| {
                destinations.iter().any(|to| matches!(to, Destination::Reused(id) if *id == input))
            };
            let destination = if let Some(value) = value.filter(|&id| self.values[id].is_on_card())
            {
                // One lock is this run's own.
                match self.values[value].locks {
                    1 => Destination::Existing(value),
                    _ => Destination::Discarded(new(self, bytes)?),
                }
            } else if let Some(input) =
                self.reusable(id, index, fusion, locked).find(|&id| !taken(id))
            {
                Destination::Reused(input)
            } else {
                Destination::New(new(self, bytes)?)
            };
            destinations.push(destination);
        }
        let (scratch_bytes, checks) = match &self.recipes[id].work {
            Work::Primitive(call) => (call.needs.scratch_bytes, call.needs.checks),
            _ => (0, None),
        };
        let scratch = match scratch_bytes {
            0 => None,
            bytes => Some(self.allocate(bytes, tag.with_purpose(Purpose::Workspace))?),
        };
        // A rebuild would report again what the first run has.
        let checks = checks.filter(|_| self.recipes[id].pending);
        let check = checks.map_or(Check(0), |checked| self.register_check(checked, tag));

        if self.spill.is_some() {
            self.reach_host(&traffic.unwrap_or_default(), self.bytes_to_host(id, destinations))?;
        }
        if let Err(error) = self.launch(id, fusion, destinations, operands, scratch.as_ref(), check)
        {
            for destination in &*destinations {
                if let Destination::Existing(spoiled) = *destination {
                    self.drop_bytes(spoiled);
                }
            }
            return Err(error);
        }
        let in_place = matches!(destinations[0], Destination::Reused(_));
        let time = self.run_time(&self.recipes[id], fusion, in_place);
        let recipe = &mut self.recipes[id];
        (recipe.time, recipe.has_run) = (time + REBUILD_OVERHEAD, true);
        self.steps.note_run(time, recipe.pending);
        locked.iter().for_each(|&id| self.touch(id));
        for &inlined in &fusion.inlined {
            self.recipes[inlined].was_inlined = true;
            if let Some(value) = self.recipes[inlined].results[0].value {
                self.leave_component(value);
            }
        }
        self.install(id, destinations, tag);
        Ok(())
    }

    fn traffic_of_run(&self, id: RecipeId, fusion: &Fusion, locked: &[ValueId]) -> Traffic {
        let (recipe, mut traffic) = (&self.recipes[id], self.traffic_of(fusion));
        let Work::Primitive(Invocation { needs, .. }) = &recipe.work else { return traffic };
        let is_copied =
            needs.updates_input && self.reusable(id, 0, fusion, locked).next().is_none();
        let mut part = needs.effort.part.filter(|_| !is_copied);
        for read in &recipe.reads {
            let bytes = part
                .take()
                .unwrap_or(self.bytes_read(read.value, self.layouts.distinct_len(read.layout)));
            read.value.into_iter().for_each(|input| traffic.add(input, bytes));
        }
        traffic
    }

    /// How much of its outputs a recipe writes on the host.
    fn bytes_to_host(&self, id: RecipeId, destinations: &[Destination]) -> usize {
        let part = match &self.recipes[id].work {
            Work::Primitive(call) => call.needs.effort.part,
            _ => None,
        };
        let written = destinations.iter().map(|destination| match destination {
            Destination::New(Room::Host(block)) | Destination::Discarded(Room::Host(block)) => {
                block.len()
            }
            &Destination::Reused(input) if !self.values[input].is_on_card() => {
                part.unwrap_or(self.values[input].bytes)
            }
            _ => 0,
        });
        written.sum()
    }

    /// The inputs whose blocks can become result `index` of a recipe.
    fn reusable<'a>(
        &'a self,
        id: RecipeId,
        index: usize,
        fusion: &'a Fusion,
        locked: &'a [ValueId],
    ) -> impl Iterator<Item = ValueId> {
        let recipe = &self.recipes[id];
        let (leaves, base) = match &recipe.work {
            Work::Map(_) => (&fusion.leaves[..], None),
            Work::Primitive(call) if index == 0 => {
                (&[][..], call.needs.updates_input.then(|| self.read_of(&recipe.reads[0])))
            }
            _ => (&[][..], None),
        };
        let read_once = move |read: &Read| {
            leaves.iter().filter(|leaf| leaf.read.value == read.value).count() == 1
        };
        let leaves = leaves
            .iter()
            .filter(move |leaf| leaf.sole && read_once(&leaf.read))
            .map(|leaf| leaf.read.borrowed());
        let base = base.filter(move |read| {
            read.value.is_some_and(|input| {
                self.is_sole_reader(Some(id), input) && self.values[input].readers.len() == 1
            })
        });
        let output = &recipe.results[index];
        leaves.chain(base).filter_map(move |read| {
            let input = read.value?;
            let value = &self.values[input];
            let fits = value.dtype == output.dtype
                && value.bytes == self.bytes_of(output)
                && read.layout.same_elements(&self.layouts[output.layout]);
            let own_locks = locked.iter().filter(|&&id| id == input).count();
            (fits && value.locks as usize == own_locks).then_some(input)
        })
    }

    #[inline]
    pub(super) fn operand(&self, hold: &Hold<'_>, read: Read<&Layout>) -> RawTensor {
        let layout = read.layout.clone();
        match read.value.map(|id| &self.values[id]) {
            Some(value) => {
                RawTensor { base: hold.address(value.nearest_block()), dtype: value.dtype, layout }
            }
            None => RawTensor::positions(layout),
        }
    }

    /// Resolves addresses, now that nothing more will be allocated, and calls the back end.
    fn launch(
        &mut self,
        id: RecipeId,
        Fusion { program, leaves, .. }: &Fusion,
        destinations: &[Destination],
        operands: &mut Vec<RawTensor>,
        scratch: Option<&Block>,
        check: Check,
    ) -> Result<()> {
        let recipe = &self.recipes[id];
        if recipe.results.iter().all(|result| self.bytes_of(result) == 0) {
            return Ok(());
        }
        let hold = self.arena.hold();
        operands.clear();
        match recipe.work {
            Work::Primitive(_) => operands
                .extend(recipe.reads.iter().map(|read| self.operand(&hold, self.read_of(read)))),
            _ => {
                operands.extend(leaves.iter().map(|leaf| self.operand(&hold, leaf.read.borrowed())))
            }
        }
        for (destination, result) in destinations.iter().zip(&recipe.results) {
            let base = hold.address(match destination {
                Destination::New(room) | Destination::Discarded(room) => room.block(),
                Destination::Reused(id) | Destination::Existing(id) => {
                    self.values[*id].nearest_block()
                }
            });
            let layout = self.layouts[result.layout].clone();
            operands.push(RawTensor { base, dtype: result.dtype, layout });
        }
        let (inputs, outputs) = operands.split_at(operands.len() - destinations.len());
        let backend = &mut *self.backend;
        backend.bind_workspace(hold.address(&self.workspace));

        match &recipe.work {
            Work::Primitive(Invocation { primitive, needs, .. }) => {
                if needs.updates_input {
                    backend.copy(&inputs[0], &outputs[0])?;
                }
                let scratch = &RawTensor {
                    // An empty scratch has no block, and any live one will do for its address.
                    base: hold.address(scratch.unwrap_or(&self.workspace)),
                    dtype: DType::U8,
                    layout: Layout::line(needs.scratch_bytes),
                };
                primitive.run(backend, &Launch { inputs, outputs, scratch, check })
            }
            Work::Reduce(_, reduction) => backend.reduce(&Reduce {
                program,
                fold: reduction.fold,
                shape: &self.layouts[recipe.reads[0].layout].shape,
                kept: reduction.kept,
                along_memory: reduction.along_memory,
                in_eights: reduction.in_eights,
                inputs,
                outputs,
            }),
            Work::Map(_) => backend.map(&Map { program, inputs, outputs, unless_faulted: false }),
        }
    }

    /// Hands the written blocks to their values, and lets go of what the recipe no longer needs.
    fn install(&mut self, id: RecipeId, destinations: &mut Vec<Destination>, tag: Tag) {
        let mut lost_an_input = false;
        for (index, destination) in destinations.drain(..).enumerate() {
            let room = match destination {
                Destination::New(room) => Some(room),
                Destination::Existing(_) | Destination::Discarded(_) => None,
                Destination::Reused(input) => {
                    lost_an_input |= self.values[input].recipe.is_none();
                    self.take_bytes(input).inspect(|room| room.block().retag(tag))
                }
            };
            if let (Some(room), Some(output)) = (room, self.recipes[id].results[index].value) {
                self.give_bytes(output, room);
                self.values[output].queue_if_unreferenced(output, &mut self.maybe_dead);
            }
        }
        self.stop_pending(id);
        if lost_an_input {
            let outputs: ValueIds = self.recipes[id].outputs().collect();
            outputs.into_iter().for_each(|output| self.cut(output));
        } else {
            self.retire(id);
        }
    }
}
