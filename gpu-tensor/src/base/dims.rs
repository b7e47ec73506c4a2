//! One number for each axis.
//!
//! A small op copies and measures dozens of these, which general small vectors make a fifth of its
//! cost. Up to four numbers lie inline and are padded with ones, so that a copy or a product over
//! them needs no loop.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::ops::{Deref, DerefMut};

const INLINE: usize = 4;

/// A length that is known to be within [`INLINE`], which spares each access a check.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(usize)]
enum Len {
    Zero,
    One,
    Two,
    Three,
    Four,
}

const LENS: [Len; INLINE + 1] = [Len::Zero, Len::One, Len::Two, Len::Three, Len::Four];

#[derive(PartialEq, Eq)]
pub(crate) struct Dims(Numbers);

#[derive(PartialEq, Eq)]
enum Numbers {
    Inline(Len, [usize; INLINE]),
    /// Only if there are too many to be inline.
    Spilled(Box<[usize]>),
}

#[inline(always)]
pub(crate) fn dims_by_axis(rank: usize, mut number: impl FnMut(usize) -> usize) -> Dims {
    let Some(&len) = LENS.get(rank) else { return spill(rank, &mut number) };
    let mut at = |axis| if axis < rank { number(axis) } else { 1 };
    Dims(Numbers::Inline(len, [at(0), at(1), at(2), at(3)]))
}

#[inline]
pub(crate) fn dims(numbers: &[usize]) -> Dims {
    dims_by_axis(numbers.len(), |axis| numbers[axis])
}

#[cold]
fn spill(rank: usize, number: &mut dyn FnMut(usize) -> usize) -> Dims {
    Dims(Numbers::Spilled((0..rank).map(number).collect()))
}

impl Dims {
    /// The numbers and then ones, if there are few enough.
    #[inline]
    pub fn padded(&self) -> Option<&[usize; INLINE]> {
        match &self.0 {
            Numbers::Inline(_, numbers) => Some(numbers),
            Numbers::Spilled(_) => None,
        }
    }

    pub fn push(&mut self, number: usize) {
        match &mut self.0 {
            Numbers::Inline(len, numbers) if *len != Len::Four => {
                numbers[*len as usize] = number;
                *len = LENS[*len as usize + 1];
            }
            _ => *self = spill(self.len() + 1, &mut |axis| *self.get(axis).unwrap_or(&number)),
        }
    }

    pub fn pop(&mut self) -> Option<usize> {
        let (&last, rest) = self.split_last()?;
        *self = dims(rest);
        Some(last)
    }
}

impl Default for Dims {
    fn default() -> Self {
        dims(&[])
    }
}

impl Clone for Dims {
    #[inline]
    fn clone(&self) -> Self {
        match &self.0 {
            &Numbers::Inline(len, numbers) => Self(Numbers::Inline(len, numbers)),
            Numbers::Spilled(numbers) => spill(numbers.len(), &mut |axis| numbers[axis]),
        }
    }
}

impl Deref for Dims {
    type Target = [usize];

    #[inline]
    fn deref(&self) -> &[usize] {
        match &self.0 {
            Numbers::Inline(len, numbers) => &numbers[..*len as usize],
            Numbers::Spilled(numbers) => numbers,
        }
    }
}

impl DerefMut for Dims {
    #[inline]
    fn deref_mut(&mut self) -> &mut [usize] {
        match &mut self.0 {
            Numbers::Inline(len, numbers) => &mut numbers[..*len as usize],
            Numbers::Spilled(numbers) => numbers,
        }
    }
}

impl Extend<usize> for Dims {
    fn extend<I: IntoIterator<Item = usize>>(&mut self, numbers: I) {
        numbers.into_iter().for_each(|number| self.push(number));
    }
}

impl FromIterator<usize> for Dims {
    fn from_iter<I: IntoIterator<Item = usize>>(numbers: I) -> Self {
        let mut all = Self::default();
        all.extend(numbers);
        all
    }
}

impl<'a> IntoIterator for &'a Dims {
    type Item = &'a usize;
    type IntoIter = std::slice::Iter<'a, usize>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter()
    }
}

impl Hash for Dims {
    #[inline]
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        match self.padded() {
            Some(numbers) => numbers.iter().for_each(|&number| hasher.write_usize(number)),
            None => self[..].hash(hasher),
        }
    }
}

impl fmt::Debug for Dims {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self[..].fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_numbers_are_equal_however_they_were_made() {
        let numbers = [5, 0, 7, 1, 9, 2, 3];
        let mut grown = Dims::default();
        for len in 1..=numbers.len() {
            grown.push(numbers[len - 1]);
            assert_eq!((&grown, &grown[..]), (&dims(&numbers[..len]), &numbers[..len]));
        }
        for len in (0..numbers.len()).rev() {
            assert_eq!(grown.pop(), Some(numbers[len]));
            assert_eq!(grown.clone(), dims(&numbers[..len]));
        }
        assert_eq!((grown.pop(), grown.padded()), (None, Some(&[1; INLINE])));
    }
}
