//! The loop nest that visits several strided operands together.

use smallvec::{SmallVec, smallvec};

use super::Operand;
use crate::layout::Dims;

/// Nested loops, outermost first. There is always at least one.
#[derive(Clone, Debug)]
pub(crate) struct Axes {
    pub sizes: Dims,
    /// `strides[operand][loop]`, in elements.
    pub strides: SmallVec<[Dims; 8]>,
}

impl Axes {
    /// Visits `axes` of `shape` in that order, with as few loops as all the operands allow.
    pub fn collapse<'a>(
        shape: &[usize],
        axes: impl IntoIterator<Item = usize>,
        operands: impl Iterator<Item = &'a Operand> + Clone,
    ) -> Self {
        let mut sizes = Dims::new();
        let mut strides: SmallVec<[Dims; 8]> = operands.clone().map(|_| Dims::new()).collect();
        for axis in axes.into_iter().filter(|&axis| shape[axis] != 1) {
            let steps = || operands.clone().map(|operand| operand.layout.strides[axis]);
            let continues =
                |(outer, step): (&Dims, usize)| outer.last() == Some(&(step * shape[axis]));
            let mut size = shape[axis];
            if strides.iter().zip(steps()).all(continues) {
                size *= sizes.pop().unwrap_or(1);
                strides.iter_mut().for_each(|outer| _ = outer.pop());
            }
            sizes.push(size);
            strides.iter_mut().zip(steps()).for_each(|(outer, step)| outer.push(step));
        }
        if sizes.is_empty() {
            sizes.push(1);
            strides.fill(smallvec![0]);
        }
        Self { sizes, strides }
    }

    pub fn rank(&self) -> usize {
        self.sizes.len()
    }

    /// The number of elements visited.
    pub fn len(&self) -> usize {
        self.sizes.iter().product()
    }
}
