//! Changing parameters in place, all of them or none.
//!
//! An update that ran out of memory half way would leave weights that no step made. So it has two
//! phases.
//!
//! *Prepare* may fail and changes no value: it realizes and locks all that the writes read, and
//! sees to it that nothing else still depends on the bytes to be overwritten. *Commit* allocates
//! nothing.

use std::borrow::Cow;

use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

use super::fuse::Fusion;
use super::graph::{Value, ValueIds};
use super::spill::{Room, Traffic};
use super::{Engine, Pointwise, Read, Reads, ValueId};
use crate::backend::{Backend, Map, RawTensor};
use crate::base::{Layout, Result};

type Targets = SmallVec<[(ValueId, Layout); 4]>;

/// New contents for some values.
pub(crate) struct Write<'a> {
    /// Each whole, and all of one shape.
    pub targets: Targets,
    pub source: NewBytes<'a>,
}

pub(crate) enum NewBytes<'a> {
    /// Each read has a handle, which preparing takes over.
    Formula(Pointwise, Reads),
    /// Gives the bytes of the one target, as they lie in memory, when it is written.
    Host(Source<'a>),
}

type Source<'a> = Box<dyn Fn() -> Result<Cow<'a, [u8]>> + 'a>;

enum Action<'a> {
    Map(Box<Fusion>),
    Upload(Source<'a>),
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    /// Compiling and loading the kernels, which can fail.
    Load,
    Launch,
}

/// Writes that can no longer run out of memory. They must be committed or abandoned.
#[derive(Default)]
pub(crate) struct PreparedWrites<'a> {
    steps: Vec<(Action<'a>, Targets)>,
    locks: Vec<ValueId>,
    /// For a target whose old bytes are still needed, the copy that is written in its place.
    copies: FxHashMap<ValueId, ValueId>,
}

impl Engine {
    /// Every write sees the values from before any of them. `aliased` are targets that a tensor
    /// shares.
    pub fn prepare_writes<'a>(
        &mut self,
        writes: Vec<Write<'a>>,
        aliased: &[ValueId],
    ) -> Result<PreparedWrites<'a>> {
        let mut prepared = PreparedWrites::default();
        let mut handles = Vec::new();
        for write in &writes {
            if let NewBytes::Formula(_, reads) = &write.source {
                handles.extend(reads.iter().filter_map(|read| read.value));
            }
        }
        let fused = self.check_not_lost().and_then(|()| {
            writes.into_iter().try_for_each(|write| self.prepare_write(write, &mut prepared))
        });
        // Gradients that were inlined go now, and so no longer count as readers of the targets.
        handles.into_iter().for_each(|id| self.release_handle(id));
        let protected = fused.and_then(|()| self.protect_readers(&mut prepared, aliased));
        let kernels = prepared.steps.iter().filter_map(|(step, _)| match step {
            Action::Map(fusion) => Some(&**fusion),
            Action::Upload(_) => None,
        });
        let fetched = protected.and_then(|()| self.fetch_for_update(kernels));
        match fetched.and_then(|()| self.run_writes(&prepared, Phase::Load)) {
            Ok(()) => Ok(prepared),
            Err(error) => {
                self.abandon_writes(prepared);
                Err(error)
            }
        }
    }

    fn prepare_write<'a>(
        &mut self,
        write: Write<'a>,
        prepared: &mut PreparedWrites<'a>,
    ) -> Result<()> {
        let step = match write.source {
            NewBytes::Host(source) => {
                // No kernel is there to hold an upload back after a fault.
                self.wait_if_unchecked()?;
                Action::Upload(source)
            }
            NewBytes::Formula(pointwise, reads) => loop {
                let dtypes = write.targets.iter().map(|&(id, _)| self.values[id].dtype);
                let mut fusion = Fusion::default();
                let reads: Vec<_> = reads.iter().map(Read::borrowed).collect();
                self.fuse(&mut fusion, None, &pointwise, &reads, dtypes);
                let leaves: ValueIds =
                    fusion.leaves.iter().filter_map(|leaf| leaf.read.value).collect();
                // Building one leaf can change what the others should be, so fuse again after it.
                if let Some(&missing) = leaves.iter().find(|&&id| !self.values[id].has_bytes()) {
                    self.build(missing)?;
                    prepared.locks.push(missing);
                    continue;
                }
                leaves.iter().for_each(|&id| self.values[id].locks += 1);
                prepared.locks.extend(leaves);
                break Action::Map(Box::new(fusion));
            },
        };
        prepared.steps.push((step, write.targets));
        Ok(())
    }

    fn protect_readers(
        &mut self,
        prepared: &mut PreparedWrites<'_>,
        aliased: &[ValueId],
    ) -> Result<()> {
        let mut needed: FxHashSet<ValueId> = aliased.iter().copied().collect();
        let mut written: FxHashMap<ValueId, (usize, &Layout)> = FxHashMap::default();
        for (order, (step, targets)) in prepared.steps.iter().enumerate() {
            written.extend(targets.iter().map(|(id, layout)| (*id, (order, layout))));
            let Action::Map(fusion) = step else { continue };
            // A write can read its own element, or what a later write changes, and nothing else.
            needed.extend(fusion.leaves.iter().filter_map(|leaf| {
                let id = leaf.read.value?;
                let &(writer, layout) = written.get(&id)?;
                (writer < order || !leaf.read.layout.same_elements(layout)).then_some(id)
            }));
        }
        let targets = || prepared.steps.iter().flat_map(|(_, targets)| targets).map(|&(id, _)| id);
        let is_read = |&id: &ValueId| !self.values[id].readers.is_empty() && !needed.contains(&id);
        self.cut_readers(&targets().filter(is_read).collect::<Vec<_>>())?;
        for id in targets() {
            if needed.contains(&id) || !self.values[id].readers.is_empty() {
                prepared.copies.insert(id, self.duplicate(id)?);
            }
        }
        Ok(())
    }

    /// Realizes and cuts what depends on `targets`, unless copies of them take less memory.
    fn cut_readers(&mut self, targets: &[ValueId]) -> Result<()> {
        let mut holders = self.referenced_descendants(targets, usize::MAX).unwrap_or_default();
        let bytes = |sum: usize, &id: &ValueId| sum.saturating_add(self.values[id].bytes);
        // Cutting takes memory for those that have no bytes, or that could give theirs up.
        let is_dear =
            |id: &ValueId| !self.values[*id].has_bytes() || self.is_held_result(&self.values[*id]);
        if holders.iter().filter(|id| is_dear(id)).fold(0, bytes) > targets.iter().fold(0, bytes) {
            // The others cost nothing to cut, and may spare some targets their copy.
            holders.retain(|id| !is_dear(id));
        }
        for holder in holders {
            self.build(holder)?;
            self.cut(holder);
            self.unlock([holder]);
        }
        Ok(())
    }

    /// A new value, with one handle, that has the bytes of another. It takes over the original
    /// block on the card if it may, so that a parameter keeps its address and launches repeat.
    fn duplicate(&mut self, id: ValueId) -> Result<ValueId> {
        let &Value { dtype, bytes, tag, was_pinned, .. } = &self.values[id];
        let mut room = self.allocate_anywhere(bytes, tag)?;
        let mut traffic = Traffic::default();
        traffic.add(id, bytes);
        self.reach_host(&traffic, if let Room::Host(_) = room { bytes } else { 0 })?;
        let hold = self.arena.hold();
        let from = self
            .operand(&hold, Read { value: Some(id), layout: &Layout::line(bytes / dtype.size()) });
        let to = RawTensor { base: hold.address(room.block()), ..from.clone() };
        self.backend.copy(&from, &to)?;
        drop(hold);
        if let (Some(original), Room::Card(block), false) =
            (&mut self.values[id].block, &mut room, was_pinned)
        {
            std::mem::swap(original, block);
        }
        let copy = self.add_value(dtype, bytes, tag);
        self.give_bytes(copy, room);
        Ok(copy)
    }

    /// Returns the targets that now live in a new value, and that value, with one handle.
    pub fn commit_writes(
        &mut self,
        mut prepared: PreparedWrites<'_>,
    ) -> Result<FxHashMap<ValueId, ValueId>> {
        let result = self
            .run_writes(&prepared, Phase::Launch)
            .map(|()| std::mem::take(&mut prepared.copies));
        self.abandon_writes(prepared);
        result
    }

    fn run_writes(&mut self, prepared: &PreparedWrites<'_>, phase: Phase) -> Result<()> {
        for (step, targets) in prepared.steps.iter().filter(|(_, targets)| !targets[0].1.is_empty())
        {
            let written = targets.iter().map(|(id, layout)| Read {
                value: Some(*prepared.copies.get(id).unwrap_or(id)),
                layout,
            });
            let written: &SmallVec<[_; 4]> = &written.collect();
            let ids = || written.iter().filter_map(|target| target.value);
            match (step, phase) {
                (Action::Upload(_), Phase::Load) => {}
                (Action::Upload(source), Phase::Launch) => ids().try_for_each(|id| {
                    self.drop_second_copy(id);
                    self.overwrite(id, &source()?)
                })?,
                (Action::Map(fusion), Phase::Load) => {
                    self.write_map(fusion, written, |backend, map| backend.load_map(map))?
                }
                (Action::Map(fusion), Phase::Launch) => {
                    ids().for_each(|id| self.drop_second_copy(id));
                    let on_host =
                        ids().map(|id| &self.values[id]).filter(|value| !value.is_on_card());
                    self.reach_host(
                        &self.traffic_of(fusion),
                        on_host.map(|value| value.bytes).sum(),
                    )?;
                    self.write_map(fusion, written, |backend, map| backend.map(map))?;
                    self.steps.note_run(
                        self.pass_time(fusion, ids().map(|id| self.values[id].bytes)),
                        true,
                    );
                    ids().for_each(|id| self.touch(id));
                }
            }
        }
        Ok(())
    }

    fn write_map(
        &mut self,
        fusion: &Fusion,
        targets: &[Read<&Layout>],
        call: fn(&mut dyn Backend, &Map<'_>) -> Result<()>,
    ) -> Result<()> {
        let hold = self.arena.hold();
        let inputs = &Vec::from_iter(
            fusion.leaves.iter().map(|leaf| self.operand(&hold, leaf.read.borrowed())),
        );
        let outputs = &Vec::from_iter(targets.iter().map(|&target| self.operand(&hold, target)));
        call(
            &mut *self.backend,
            &Map { program: &fusion.program, inputs, outputs, unless_faulted: true },
        )
    }

    pub fn abandon_writes(&mut self, prepared: PreparedWrites<'_>) {
        prepared.copies.into_values().for_each(|copy| self.release_handle(copy));
        self.unlock(prepared.locks);
    }
}
