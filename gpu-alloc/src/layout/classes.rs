//! Size classes for holes, and which classes have any.

use crate::ALIGNMENT;

/// Each doubling of size is cut into 2^5 classes. So a class holds one size up to 16 KiB, and
/// sizes within about 3% of each other above that.
const STEP_BITS: u32 = 5;

pub const COUNT: usize = class_of(usize::MAX) + 1;

#[inline]
pub const fn class_of(bytes: usize) -> usize {
    let units = bytes / ALIGNMENT;
    let shift = (units | 1 << STEP_BITS).ilog2() - STEP_BITS;
    ((shift as usize) << STEP_BITS) + (units >> shift)
}

/// A set of classes that finds the next member in a few instructions.
#[derive(Default)]
pub struct ClassSet {
    words: [u64; COUNT.div_ceil(64)],
    /// Bit `i` is set if `words[i]` is not zero.
    summary: u64,
}

impl ClassSet {
    #[inline]
    pub fn insert(&mut self, class: usize) {
        self.words[class / 64] |= 1 << (class % 64);
        self.summary |= 1 << (class / 64);
    }

    #[inline]
    pub fn remove(&mut self, class: usize) {
        self.words[class / 64] &= !(1 << (class % 64));
        self.summary &= !(u64::from(self.words[class / 64] == 0) << (class / 64));
    }

    /// The smallest member greater than `class`.
    #[inline]
    pub fn above(&self, class: usize) -> Option<usize> {
        let mut word = class / 64;
        let mut bits = self.words[word] & (!1 << (class % 64));
        if bits == 0 {
            word = (self.summary & (!1 << word)).trailing_zeros() as usize;
            bits = *self.words.get(word)?;
        }
        Some(word * 64 + bits.trailing_zeros() as usize)
    }

    /// The members, largest first.
    pub fn descending(&self) -> impl Iterator<Item = usize> {
        self.words.iter().enumerate().rev().flat_map(|(word, &(mut bits))| {
            std::iter::from_fn(move || {
                let bit = bits.checked_ilog2()?;
                bits ^= 1 << bit;
                Some(word * 64 + bit as usize)
            })
        })
    }
}
