//! Evaluates a program at every element.

use super::Cpu;
use super::machine::BLOCK;
use crate::backend::Map;

/// Rows at least this long get blocks of their own, which can then be read in place. Shorter ones
/// are copied together to fill a block.
const LONG_ROW: usize = 128;

pub(super) fn run(Cpu { workers, plan, machines, .. }: &mut Cpu, map: &Map<'_>) {
    let layout = &map.outputs[0].layout;
    let len = layout.len();
    plan.prepare(map.program, map.inputs, map.outputs, &layout.memory_order());
    let runs = plan.inputs.iter().chain(&plan.outputs).map(|stream| stream.run().0);
    let row = runs.filter(|&run| run >= LONG_ROW).min().unwrap_or(len);

    workers.ranges(len.div_ceil(BLOCK), plan.cost * BLOCK, |blocks| {
        let (mut start, end) = (blocks.start * BLOCK, len.min(blocks.end * BLOCK));
        machines.with(plan, row, |machine| {
            while start < end {
                let stop = end.min(start + BLOCK.min(row - start % row));
                // SAFETY: the engine vouches for the operands, and each thread has its own range.
                unsafe { machine.evaluate(start..stop) };
                start = stop;
            }
        });
    });
}
