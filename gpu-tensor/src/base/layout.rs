//! How a tensor's indices map to elements of its storage. Views are arithmetic on this alone.

use std::iter::zip;

use smallvec::SmallVec;

use super::{Dims, Result, dims, dims_by_axis, ensure};

/// The most axes that a tensor can have.
pub const MAX_RANK: usize = 8;

/// Checks that a tensor can have `shape`, so that no later arithmetic on it overflows.
#[track_caller]
pub(crate) fn check_shape(name: &'static str, shape: &[usize]) -> Result<()> {
    ensure!(shape.len() <= MAX_RANK, name, "{shape:?} has more than {MAX_RANK} axes");
    let elements = shape.iter().try_fold(1usize, |product, &size| product.checked_mul(size.max(1)));
    ensure!(elements.is_some_and(|count| count < 1 << 58), name, "{shape:?} has too many elements");
    Ok(())
}

/// Element `i` lies at `offset + i · strides`, counted in elements.
///
/// Methods trust their arguments: ops check what users pass before they get here.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Layout {
    pub shape: Dims,
    pub strides: Dims,
    pub offset: usize,
}

impl Layout {
    /// Row-major, with no gaps.
    pub fn contiguous(shape: &[usize]) -> Self {
        let mut layout = Self { shape: dims(shape), strides: dims(shape), offset: 0 };
        let mut stride = 1;
        for size in layout.strides.iter_mut().rev() {
            stride *= std::mem::replace(size, stride).max(1);
        }
        layout
    }

    /// One axis, with no gaps.
    #[inline]
    pub fn line(len: usize) -> Self {
        Self { shape: dims(&[len]), strides: dims(&[1]), offset: 0 }
    }

    /// No gaps, with the axes nested as `order` lists them, outermost first.
    pub fn dense(shape: &[usize], order: &[usize]) -> Self {
        let mut strides = dims_by_axis(shape.len(), |_| 0);
        let mut stride = 1;
        for &axis in order.iter().rev() {
            strides[axis] = stride;
            stride *= shape[axis].max(1);
        }
        Self { shape: dims(shape), strides, offset: 0 }
    }

    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    pub fn len(&self) -> usize {
        self.measure(|shape, _| shape.iter().product())
    }

    pub fn is_empty(&self) -> bool {
        self.measure(|shape, _| shape.contains(&0))
    }

    /// A function of the sizes and strides, which further axes of size 1 must not change.
    #[inline(always)]
    fn measure<T>(&self, measure: impl Fn(&[usize], &[usize]) -> T) -> T {
        #[cold]
        #[inline(never)]
        fn in_a_loop<T>(layout: &Layout, measure: impl Fn(&[usize], &[usize]) -> T) -> T {
            measure(&layout.shape, &layout.strides)
        }
        match (self.shape.padded(), self.strides.padded()) {
            (Some(shape), Some(strides)) => measure(shape, strides),
            _ => in_a_loop(self, measure),
        }
    }

    /// Each axis's size and stride.
    pub fn axes(&self) -> impl DoubleEndedIterator<Item = (usize, usize)> + ExactSizeIterator {
        self.shape.iter().copied().zip(self.strides.iter().copied())
    }

    /// The number of elements, not counting those that broadcasting repeats.
    pub fn distinct_len(&self) -> usize {
        let distinct =
            |(&size, &stride): (&usize, &usize)| if stride == 0 { size.min(1) } else { size };
        self.measure(|shape, strides| zip(shape, strides).map(distinct).product())
    }

    /// The distance from the first element to just past the last.
    pub fn span(&self) -> usize {
        if self.is_empty() {
            return 0;
        }
        let reach = |(size, stride): (&usize, &usize)| (size - 1) * stride;
        1 + self.measure(|shape, strides| zip(shape, strides).map(reach).sum::<usize>())
    }

    /// The offset of each element, in row-major order.
    pub fn offsets(&self) -> impl Iterator<Item = usize> {
        let (mut index, mut next): (Dims, _) = (dims_by_axis(self.rank(), |_| 0), self.offset);
        (0..self.len()).map(move |_| {
            let offset = next;
            for (index, (size, stride)) in index.iter_mut().zip(self.axes()).rev() {
                *index += 1;
                next += stride;
                if *index < size {
                    break;
                }
                *index = 0;
                next -= size * stride;
            }
            offset
        })
    }

    pub fn is_contiguous(&self) -> bool {
        let is_dense = |shape: &[usize], strides: &[usize]| {
            let mut expected = 1;
            zip(shape, strides).rev().all(|(&size, &stride)| {
                let matches = size == 1 || stride == expected;
                expected *= size;
                matches
            })
        };
        self.measure(is_dense) || self.is_empty()
    }

    /// Whether both name the same element at every index.
    pub fn same_elements(&self, other: &Self) -> bool {
        self.offset == other.offset
            && self.shape == other.shape
            && self.axes().zip(&other.strides).all(|((size, a), &b)| size == 1 || a == b)
    }

    /// The axes from outermost to innermost. Those that say nothing of the order (broadcast, or
    /// of size 1) keep their places.
    pub fn memory_order(&self) -> Dims {
        let ordered = |&axis: &usize| self.shape[axis] > 1 && self.strides[axis] != 0;
        let mut order = dims_by_axis(self.rank(), |axis| axis);
        if self.strides.is_sorted_by(|outer, inner| outer >= inner) {
            return order;
        }
        let mut sorted: Dims = (0..self.rank()).filter(ordered).collect();
        sorted.sort_by_key(|&axis| std::cmp::Reverse(self.strides[axis]));
        for (place, axis) in (0..self.rank()).filter(ordered).zip(&sorted) {
            order[place] = *axis;
        }
        order
    }

    pub fn permute(&self, order: &[usize]) -> Self {
        Self {
            shape: dims_by_axis(order.len(), |place| self.shape[order[place]]),
            strides: dims_by_axis(order.len(), |place| self.strides[order[place]]),
            offset: self.offset,
        }
    }

    pub fn transpose(&self, a: usize, b: usize) -> Self {
        let mut layout = self.clone();
        layout.shape.swap(a, b);
        layout.strides.swap(a, b);
        layout
    }

    /// `len` indices of `axis`, from `start`, `step` apart.
    pub fn slice(&self, axis: usize, start: usize, len: usize, step: usize) -> Self {
        let mut layout = self.clone();
        layout.shape[axis] = len;
        if len > 0 {
            layout.offset += start * self.strides[axis];
        }
        if len > 1 {
            layout.strides[axis] *= step;
        }
        layout
    }

    pub fn narrow(&self, axis: usize, start: usize, len: usize) -> Self {
        self.slice(axis, start, len, 1)
    }

    /// Fixes `axis` at `index`, and removes it.
    pub fn select(&self, axis: usize, index: usize) -> Self {
        let without = |numbers: &[usize]| {
            dims_by_axis(numbers.len() - 1, |place| numbers[place + usize::from(place >= axis)])
        };
        let offset = self.offset + index * self.strides[axis];
        Self { shape: without(&self.shape), strides: without(&self.strides), offset }
    }

    pub fn unsqueeze(&self, axis: usize) -> Self {
        // Every matrix product comes this way.
        if let (0, &[rows, columns], &[down, across]) = (axis, &*self.shape, &*self.strides) {
            let (shape, strides) = (dims(&[1, rows, columns]), dims(&[rows * down, down, across]));
            return Self { shape, strides, offset: self.offset };
        }
        let with = |numbers: &[usize], new: usize| {
            dims_by_axis(numbers.len() + 1, |place| match place == axis {
                true => new,
                false => numbers[place - usize::from(place > axis)],
            })
        };
        let stride = self.axes().nth(axis).map_or(1, |(size, stride)| size * stride);
        Self {
            shape: with(&self.shape, 1),
            strides: with(&self.strides, stride),
            offset: self.offset,
        }
    }

    /// Repeats the elements to fill `shape`, which the present shape must broadcast to.
    pub fn broadcast(&self, shape: &[usize]) -> Self {
        let mut strides = dims_by_axis(shape.len(), |_| 0);
        let added = shape.len() - self.rank();
        for (axis, (size, stride)) in self.axes().enumerate() {
            if size == shape[added + axis] {
                strides[added + axis] = stride;
            }
        }
        Self { shape: dims(shape), strides, offset: self.offset }
    }

    /// The fewest axes that give the same elements in the same order, innermost first.
    fn runs(&self) -> SmallVec<[(usize, usize); 4]> {
        let mut runs: SmallVec<[(usize, usize); 4]> = SmallVec::new();
        for (size, stride) in self.axes().rev().filter(|&(size, _)| size != 1) {
            match runs.last_mut() {
                Some((inner, step)) if *inner * *step == stride => *inner *= size,
                _ => runs.push((size, stride)),
            }
        }
        runs
    }

    /// The same elements in the same order under `shape`, if strides can express that.
    pub fn reshape(&self, shape: &[usize]) -> Option<Self> {
        let layout = Self::contiguous(shape);
        if self.is_contiguous() {
            return Some(Self { offset: self.offset, ..layout });
        }
        self.through(&layout)
    }

    /// Composes two layouts. `view` addresses the row-major numbering of this layout's indices;
    /// the result addresses, for each of `view`'s indices, the element that this layout has
    /// there. `None` if strides cannot express that.
    pub fn through(&self, view: &Self) -> Option<Self> {
        let runs = self.runs();
        let mut strides = dims_by_axis(view.rank(), |_| 0);
        let mut offset = self.offset;
        if view.is_empty() {
            return Some(Self { shape: dims(&view.shape), strides, offset });
        }
        // Each run is a digit of the row-major number. Strides work when no digit ever carries.
        let mut place = 1;
        for (run, step) in runs {
            let digit = |number: usize| number / place % run;
            let mut highest = digit(view.offset);
            offset += highest * step;
            for (axis, (size, stride)) in view.axes().enumerate().filter(|(_, axis)| axis.0 > 1) {
                strides[axis] += digit(stride) * step;
                highest += digit(stride) * (size - 1);
            }
            if highest >= run {
                return None;
            }
            place *= run;
        }
        Some(Self { shape: dims(&view.shape), strides, offset })
    }
}

/// The shape that both broadcast to, if there is one.
pub(crate) fn broadcast_shapes(a: &[usize], b: &[usize]) -> Option<Dims> {
    let (long, short) = if a.len() >= b.len() { (a, b) } else { (b, a) };
    let mut shape = dims(long);
    for (size, &other) in shape.iter_mut().rev().zip(short.iter().rev()) {
        if *size == 1 {
            *size = other;
        } else if other != 1 && other != *size {
            return None;
        }
    }
    Some(shape)
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    /// Applies a chain of views that `choices` picks.
    fn viewed(mut layout: Layout, choices: &[(u8, usize, usize)]) -> Layout {
        for &(kind, a, b) in choices {
            let axis = a % layout.rank();
            let size = layout.shape[axis];
            layout = match kind % 4 {
                0 => layout.transpose(axis, b % layout.rank()),
                1 => layout.narrow(axis, b % size, size - b % size),
                2 => layout.slice(axis, 0, size.div_ceil(2), 2),
                _ => layout.broadcast(&[&[2], &layout.shape[..]].concat()),
            };
        }
        layout
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..Default::default() })]

        #[test]
        fn composing_layouts_finds_the_same_elements(
            shape in prop::collection::vec(1..6usize, 1..4),
            inner in prop::collection::vec(any::<(u8, usize, usize)>(), 0..3),
            outer in prop::collection::vec(any::<(u8, usize, usize)>(), 0..3),
            flatten: bool,
        ) {
            let inner = viewed(Layout::contiguous(&shape), &inner);
            let whole = if flatten { dims(&[inner.len()]) } else { inner.shape.clone() };
            let view = viewed(Layout::contiguous(&whole), &outer);
            let elements = inner.offsets().collect::<Vec<_>>();
            let expected: Vec<_> = view.offsets().map(|i| elements[i]).collect();
            match inner.through(&view) {
                Some(composed) => prop_assert_eq!(composed.offsets().collect::<Vec<_>>(), expected),
                None => prop_assert!(flatten, "only merging axes can fail"),
            }
        }
    }
}
