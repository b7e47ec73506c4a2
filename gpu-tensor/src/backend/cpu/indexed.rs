//! Gather and scatter.

use std::ops::Range;

use super::memory::pointer;
use super::number::Number;
use super::stream::for_each_run;
use super::workers::Workers;
use crate::backend::axes::Axes;
use crate::backend::{Indexed, Operand};

/// The cost of an element, as [`Workers`] counts it.
const COST: usize = 4;
/// A thread's share of a scatter spans at least this many neighbours, to keep off the others'
/// cache lines.
const NEIGHBOURS: usize = 64;

/// The first index, in row-major order, that is neither below `bound` nor `ignored`.
pub(super) fn first_out_of_range(
    index: &Operand,
    bound: usize,
    ignored: Option<i64>,
) -> Option<i64> {
    let distinct = (0..index.layout.rank()).filter(|&axis| index.layout.strides[axis] != 0);
    let axes = Axes::collapse(index.shape(), distinct, std::iter::once(index));
    let stride = axes.strides[0][axes.rank() - 1];
    let mut found = None;
    for_each_run(&axes.sizes, [&axes.strides[0]], 0..axes.len(), |[offset], len| {
        // SAFETY: the offsets are those of the operand's elements.
        let read = |step| unsafe { *pointer::<i64>(index.address()).add(offset + step * stride) };
        let is_bad = |&value: &i64| value as u64 >= bound as u64 && Some(value) != ignored;
        found = found.or_else(|| (0..len).map(read).find(is_bad));
    });
    found
}

/// The pairs of elements that an [`Indexed`] names, in row-major order.
struct Pairs {
    /// Over `sparse` (which stays at 0 along the indexed axis), `dense` and `index`.
    axes: Axes,
    addresses: [u64; 3],
    last_index: i64,
    index_stride: usize,
}

impl Pairs {
    fn new(sparse: &Operand, dense: &Operand, index: &Operand, axis: usize) -> Self {
        let mut start = sparse.clone();
        let index_stride = std::mem::take(&mut start.layout.strides[axis]);
        let operands = [&start, dense, index];
        Self {
            axes: Axes::collapse(dense.shape(), 0..dense.layout.rank(), operands.into_iter()),
            addresses: operands.map(Operand::address),
            last_index: sparse.shape()[axis] as i64 - 1,
            index_stride,
        }
    }

    /// Calls `visit` with pointers to the sparse and the dense element of each pair in `range`.
    fn for_each<T>(&self, range: Range<usize>, visit: impl Fn(*mut T, *mut T)) {
        let strides = [0, 1, 2].map(|operand| &self.axes.strides[operand][..]);
        let steps = strides.map(|strides| strides[strides.len() - 1]);
        let ([sparse, dense, index], last, stride) =
            (self.addresses, self.last_index, self.index_stride);
        // SAFETY: the offsets are those of the operands' elements, and the index is clamped.
        for_each_run(&self.axes.sizes, strides, range, |offsets, len| unsafe {
            let sparse = pointer::<T>(sparse).add(offsets[0]);
            let dense = pointer::<T>(dense).add(offsets[1]);
            let index = pointer::<i64>(index).add(offsets[2]);
            let chosen =
                |step: usize| sparse.add((*index.add(step)).clamp(0, last) as usize * stride);
            if steps == [1, 1, 0] {
                // Whole rows, as in an embedding: this loop vectorises.
                let sparse = chosen(0);
                (0..len).for_each(|i| visit(sparse.add(i), dense.add(i)));
            } else {
                (0..len).for_each(|i| {
                    visit(chosen(i * steps[2]).add(i * steps[0]), dense.add(i * steps[1]))
                });
            }
        });
    }
}

pub(super) fn gather<T: Copy>(workers: &Workers, indexed: &Indexed<'_>) {
    let pairs = Pairs::new(indexed.sparse, indexed.dense, indexed.index, indexed.axis);
    workers.ranges(pairs.axes.len(), COST, |range| {
        // SAFETY: both are elements of their operands, and each dense one is in one range only.
        pairs.for_each::<T>(range, |sparse, dense| unsafe { *dense = *sparse });
    });
}

pub(super) fn scatter_add<T: Number>(workers: &Workers, indexed: &Indexed<'_>) {
    let Indexed { sparse, dense, index, axis, .. } = *indexed;
    let add = |pairs: Pairs| {
        // SAFETY: both are elements of their operands. Pairs that share a sparse element differ
        // only along the indexed axis, which is never divided between threads.
        pairs.for_each::<T>(0..pairs.axes.len(), |sparse, dense| unsafe {
            *sparse = Number::add(*sparse, *dense);
        });
    };
    let shape = dense.shape();
    let Some(divided) = (0..shape.len()).find(|&other| other != axis && shape[other] > 1) else {
        return add(Pairs::new(sparse, dense, index, axis));
    };
    let (size, unit) = (shape[divided], NEIGHBOURS.div_ceil(sparse.layout.strides[divided].max(1)));
    workers.ranges(size.div_ceil(unit), dense.layout.len() / size * unit * COST, |units| {
        let (start, end) = (units.start * unit, size.min(units.end * unit));
        let share =
            |operand: &Operand| operand.view(|layout| layout.narrow(divided, start, end - start));
        add(Pairs::new(&share(sparse), &share(dense), &share(index), axis));
    });
}
