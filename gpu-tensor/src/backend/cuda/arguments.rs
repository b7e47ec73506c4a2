//! Laying out a kernel's `Arguments` struct as the compiler does.

use smallvec::SmallVec;

use crate::backend::Operand;
use crate::backend::axes::Axes;

/// The type that a kernel counts elements in. The narrow one is much faster to divide.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum IndexType {
    U32,
    U64,
}

impl IndexType {
    /// The narrowest that suits `operands`, which all have the shape that the kernel visits.
    pub fn for_operands<'a>(count: usize, mut operands: impl Iterator<Item = &'a Operand>) -> Self {
        let fits = |number: usize| number < 1 << 31;
        if fits(count) && operands.all(|operand| fits(operand.layout.span())) {
            Self::U32
        } else {
            Self::U64
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::U32 => "u32",
            Self::U64 => "u64",
        }
    }
}

#[derive(Default)]
pub(super) struct Arguments {
    halves: SmallVec<[u32; 256]>,
}

impl Arguments {
    /// Fields of 8 bytes: pointers, `u64` and `i64`.
    pub fn words(&mut self, words: impl IntoIterator<Item = u64>) -> &mut Self {
        self.align();
        for word in words {
            self.halves.push(word as u32);
            self.halves.push((word >> 32) as u32);
        }
        self
    }

    pub fn sizes(&mut self, sizes: impl IntoIterator<Item = usize>) -> &mut Self {
        self.words(sizes.into_iter().map(|size| size as u64))
    }

    /// Fields of the type `Index`.
    pub fn indices(
        &mut self,
        index: IndexType,
        values: impl IntoIterator<Item = usize>,
    ) -> &mut Self {
        match index {
            IndexType::U32 => self.halves.extend(values.into_iter().map(|value| value as u32)),
            IndexType::U64 => _ = self.sizes(values),
        }
        self
    }

    /// A `Loops`.
    pub fn loops(&mut self, index: IndexType, axes: &Axes) -> &mut Self {
        self.divisors(index, axes.sizes.iter().copied())
            .indices(index, axes.strides.iter().flatten().copied())
    }

    /// Fields of the type `Divisor`.
    pub fn divisors(
        &mut self,
        index: IndexType,
        sizes: impl IntoIterator<Item = usize>,
    ) -> &mut Self {
        for size in sizes {
            // Granlund and Montgomery's division by multiplication, for numbers below 2^31.
            let shift = size.next_power_of_two().ilog2() as usize;
            let multiplier =
                if index == IndexType::U32 { (((1 << shift) - size) << 32) / size + 1 } else { 0 };
            self.indices(index, [size, multiplier, shift]);
        }
        self
    }

    pub fn finish(&mut self) -> &[u32] {
        self.align();
        &self.halves
    }

    fn align(&mut self) {
        if self.halves.len() % 2 == 1 {
            self.halves.push(0);
        }
    }
}
