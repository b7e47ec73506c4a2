//! A strided operand seen as one long sequence of elements.

use std::ops::Range;
use std::slice;

use smallvec::smallvec;

use super::memory::pointer;
use super::number::Number;
use super::simd::vectorised;
use crate::backend::Operand;
use crate::layout::Dims;

/// Walks `range` of the iterations of nested loops, for `N` operands at once. `visit` gets each
/// stretch of the innermost loop: where it starts in each operand, and its length.
#[inline(always)]
pub(super) fn for_each_run<const N: usize>(
    sizes: &[usize],
    strides: [&[usize]; N],
    range: Range<usize>,
    mut visit: impl FnMut([usize; N], usize),
) {
    let inner = sizes.len() - 1;
    let mut index: Dims = smallvec![0; inner];
    let index = &mut index[..];
    let (mut rows, mut column) = (range.start / sizes[inner], range.start % sizes[inner]);
    let mut row = [0; N];
    for axis in (0..inner).rev() {
        (rows, index[axis]) = (rows / sizes[axis], rows % sizes[axis]);
        (0..N).for_each(|n| row[n] += index[axis] * strides[n][axis]);
    }
    let mut left = range.len();
    while left > 0 {
        let len = left.min(sizes[inner] - column);
        visit(std::array::from_fn(|n| row[n] + column * strides[n][inner]), len);
        (left, column) = (left - len, 0);
        for axis in (0..inner).rev() {
            index[axis] += 1;
            (0..N).for_each(|n| row[n] += strides[n][axis]);
            if index[axis] < sizes[axis] {
                break;
            }
            index[axis] = 0;
            (0..N).for_each(|n| row[n] -= sizes[axis] * strides[n][axis]);
        }
    }
}

/// An operand's elements in the order of a launch. It has its own fewest loops, so a contiguous
/// operand stays one run whatever the others look like.
pub(super) struct Stream {
    /// Of the first element.
    pub address: u64,
    pub element_size: usize,
    offset: usize,
    sizes: Dims,
    strides: Dims,
}

impl Stream {
    /// Visits the axes as `order` lists them, outermost first.
    pub fn new(operand: &Operand, order: &[usize]) -> Self {
        let layout = &operand.layout;
        let (mut sizes, mut strides): (Dims, Dims) = (smallvec![1], smallvec![0]);
        for &axis in order.iter().filter(|&&axis| layout.shape[axis] != 1) {
            let (size, stride, last) = (layout.shape[axis], layout.strides[axis], sizes.len() - 1);
            if sizes[last] == 1 || strides[last] == size * stride {
                (sizes[last], strides[last]) = (sizes[last] * size, stride);
            } else {
                sizes.push(size);
                strides.push(stride);
            }
        }
        let (address, element_size) = (operand.address(), operand.dtype.size());
        Self { address, element_size, offset: layout.offset, sizes, strides }
    }

    /// The offset of the only element, if the stream repeats one.
    pub fn constant_offset(&self) -> Option<usize> {
        (self.strides[..] == [0]).then_some(self.offset)
    }

    /// The size and stride of the innermost loop.
    pub fn run(&self) -> (usize, usize) {
        let inner = self.sizes.len() - 1;
        (self.sizes[inner], self.strides[inner])
    }

    /// Where the elements of `range` are, if they lie side by side.
    pub fn in_place(&self, range: &Range<usize>) -> Option<u64> {
        let (run, 1) = self.run() else { return None };
        let (mut rest, mut offset) = (range.start, 0);
        if self.sizes.len() > 1 && rest % run + range.len() > run {
            return None;
        }
        for axis in (1..self.sizes.len()).rev() {
            offset += rest % self.sizes[axis] * self.strides[axis];
            rest /= self.sizes[axis];
        }
        Some(self.address + ((offset + rest * self.strides[0]) * self.element_size) as u64)
    }

    /// Calls `visit` with the offset of each run in `range`, and the run's share of `buffer`.
    #[inline(always)]
    fn runs<T>(
        &self,
        range: Range<usize>,
        buffer: &mut [T],
        mut visit: impl FnMut(usize, &mut [T]),
    ) {
        let mut done = 0;
        vectorised(
            #[inline(always)]
            || {
                for_each_run(
                    &self.sizes,
                    [&self.strides],
                    range,
                    #[inline(always)]
                    |[offset], len| {
                        visit(offset, &mut buffer[done..done + len]);
                        done += len;
                    },
                );
            },
        );
    }

    /// Fills `buffer` with the offsets that the layout gives the elements of `range`.
    pub fn positions(&self, range: Range<usize>, buffer: &mut [i64]) {
        let (_, stride) = self.run();
        self.runs(range, buffer, |offset, run| {
            for (step, position) in run.iter_mut().enumerate() {
                *position = (self.offset + offset + step * stride) as i64;
            }
        });
    }

    /// Copies the elements of `range` to `buffer`.
    ///
    /// # Safety
    ///
    /// The operand must be live and hold `T`, `range` must lie within it, and nothing may be
    /// writing those elements.
    pub unsafe fn read<T: Number>(&self, range: Range<usize>, buffer: &mut [T]) {
        let first = || pointer::<T>(self.address);
        // SAFETY: every offset of a run is that of an element in `range`.
        unsafe {
            match self.run().1 {
                0 => self.runs(range, buffer, |offset, run| run.fill(*first().add(offset))),
                1 => self.runs(range, buffer, |offset, run| {
                    run.copy_from_slice(slice::from_raw_parts(first().add(offset), run.len()));
                }),
                stride => self.runs(range, buffer, |offset, run| {
                    for (step, value) in run.iter_mut().enumerate() {
                        *value = *first().add(offset + step * stride);
                    }
                }),
            }
        }
    }

    /// Copies the elements at the address `from` to those of `range`.
    ///
    /// # Safety
    ///
    /// As for [`Stream::read`], and nothing else may be reading them either. `from` must hold
    /// that many other elements.
    pub unsafe fn write<T: Number>(&self, range: Range<usize>, from: u64) {
        let (mut from, (_, stride)) = (pointer::<T>(from), self.run());
        // SAFETY: every offset of a run is that of an element in `range`.
        for_each_run(&self.sizes, [&self.strides], range, |[offset], len| unsafe {
            let to = pointer::<T>(self.address).add(offset);
            if stride == 1 {
                to.copy_from_nonoverlapping(from, len);
            } else {
                (0..len).for_each(|step| *to.add(step * stride) = *from.add(step));
            }
            from = from.add(len);
        });
    }
}
