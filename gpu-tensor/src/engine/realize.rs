//! Giving a value its bytes: which recipes to run, and in what order.
//!
//! A rebuild that descends into one input at a time must hold the others meanwhile, and on a deep
//! graph that has no bound. So all the missing ancestors are found first, and run in the order in
//! which they were first made, which needs no more memory than the forward pass did. Each is
//! *reserved* until its last reader in that order has run: it is evicted only if nothing else can
//! be, and then that reader schedules it again.

use std::cmp::Reverse;

use super::execute::NextRun;
use super::graph::ValueIds;
use super::{Engine, RecipeId, ValueId};
use crate::base::Result;

/// The lists that a build works in. They are kept, since a small op takes less time to launch than
/// they would to allocate.
#[derive(Default)]
pub(super) struct Scheduler {
    /// The next one last, each with the number of the recipe that it belongs to.
    tasks: Vec<(u64, Task)>,
    /// Recipes whose inputs are still to be looked at.
    unexplored: Vec<RecipeId>,
    /// Counts schedules, to mark the recipes that the latest has met.
    schedules: u64,
    run: NextRun,
}

#[derive(Clone, Copy)]
enum Task {
    Build(ValueId),
    /// The same, once its inputs have been scheduled.
    Finish(ValueId),
    Unreserve(ValueId),
    Unlock(ValueId),
}

impl Engine {
    /// Gives a value its bytes. Unless it is locked, they may be dropped at the next allocation.
    pub fn realize(&mut self, id: ValueId) -> Result<()> {
        if !self.values[id].has_bytes() {
            self.realize_locked(id)?;
            self.unlock([id]);
        }
        Ok(())
    }

    /// Runs a recipe that has just been recorded. If that fails, its values lose their handles.
    pub fn realize_new(&mut self, values: ValueIds) -> Result<ValueIds> {
        if let Err(error) = self.realize(values[0]) {
            values.into_iter().for_each(|id| self.release_handle(id));
            return Err(error);
        }
        Ok(values)
    }

    /// Gives a value its bytes, and locks it.
    pub(super) fn realize_locked(&mut self, id: ValueId) -> Result<()> {
        if !self.values[id].has_bytes() {
            self.settle(id)?;
        }
        self.build(id)
    }

    /// [`Self::realize_locked`], with no settling first.
    pub(super) fn build(&mut self, id: ValueId) -> Result<()> {
        self.values[id].locks += 1;
        if self.values[id].has_bytes() {
            return Ok(());
        }
        let mut scheduler = self.scheduler.take().unwrap_or_default();
        let mut result = self.advance(&mut scheduler, id, false);
        while let Some((_, task)) = scheduler.tasks.pop() {
            match task {
                Task::Build(_) | Task::Finish(_) if result.is_err() => {}
                Task::Build(id) => result = self.advance(&mut scheduler, id, false),
                Task::Finish(id) => result = self.advance(&mut scheduler, id, true),
                Task::Unreserve(id) => self.unreserve(id),
                Task::Unlock(id) => self.unlock([id]),
            }
        }
        self.scheduler = Some(scheduler);
        result.inspect_err(|_| self.unlock([id]))
    }

    /// Runs the recipe of `id` if its inputs have their bytes, and else schedules them.
    fn advance(
        &mut self,
        scheduler: &mut Scheduler,
        id: ValueId,
        was_scheduled: bool,
    ) -> Result<()> {
        // Building one value can build another, or make it needless and so remove it.
        let absent = self.values.get(id).filter(|value| !value.has_bytes());
        let Some(recipe) = absent.and_then(|value| value.recipe) else { return Ok(()) };
        self.prepare_run(recipe, &mut scheduler.run);
        if scheduler.run.inputs.iter().all(|&input| self.values[input].has_bytes()) {
            return self.execute(recipe, id, &mut scheduler.run);
        }
        if scheduler.run.inputs.iter().any(|&input| self.is_pending(input)) {
            self.schedule_first_runs(scheduler, id);
            return Ok(());
        }
        if was_scheduled {
            // Building one input has evicted another. Locks ensure that this cannot go on for ever.
            for &input in &scheduler.run.inputs {
                if !self.values[input].has_bytes() {
                    self.values[input].locks += 1;
                    scheduler.tasks.push((0, Task::Unlock(input)));
                }
            }
        }
        self.schedule(scheduler, id, recipe);
        Ok(())
    }

    /// Adds the tasks that run the lazy inputs of `id`, and then come back to it. They go
    /// before any rebuild, since each lets go of operands that may not be evictable.
    fn schedule_first_runs(&mut self, scheduler: &mut Scheduler, id: ValueId) {
        let Scheduler { tasks, run: NextRun { inputs, .. }, .. } = scheduler;
        for &input in &*inputs {
            self.values[input].reservations += 1;
            tasks.push((0, Task::Unreserve(input)));
        }
        tasks.push((0, Task::Build(id)));
        let first = tasks.len();
        for &input in inputs.iter().filter(|&&input| self.is_pending(input)) {
            let number = self.recipe_of(input).map_or(0, |recipe| recipe.number);
            tasks.push((number, Task::Build(input)));
        }
        tasks[first..].sort_by_key(|&(number, _)| Reverse(number));
    }

    /// Adds the tasks that build `id`, which was prepared last, and its missing ancestors.
    fn schedule(&mut self, scheduler: &mut Scheduler, id: ValueId, mut recipe: RecipeId) {
        let Scheduler { tasks, unexplored, schedules, run: NextRun { inputs, .. } } = scheduler;
        let first = tasks.len();
        *schedules += 1;
        tasks.push((self.recipes[recipe].number, Task::Finish(id)));
        loop {
            let number = self.recipes[recipe].number;
            for &input in &*inputs {
                let value = &mut self.values[input];
                value.reservations += 1;
                tasks.push((number, Task::Unreserve(input)));
                if let Some(source) = value.recipe.filter(|_| !value.has_bytes()) {
                    let missing = &mut self.recipes[source];
                    tasks.push((missing.number, Task::Build(input)));
                    if std::mem::replace(&mut missing.schedule, *schedules) != *schedules {
                        unexplored.push(source);
                    }
                }
            }
            let Some(next) = unexplored.pop() else { break };
            recipe = next;
            self.stored_inputs(recipe, inputs);
        }
        let runs = |task| matches!(task, Task::Build(_) | Task::Finish(_));
        tasks[first..].sort_by_key(|&(number, task)| (Reverse(number), runs(task)));
    }
}
