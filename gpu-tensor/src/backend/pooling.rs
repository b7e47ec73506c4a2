//! The description of pooling, which every back end shares.

use std::ops::Range;

use super::Operand;

/// A linear map between `x` and `y` and its transpose, or the choice that defines such a map.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PoolPass {
    /// Writes each window's largest to `y`, and its tap to `taps`. That is the last NaN, else the
    /// first of equals. A window that meets only padding gives minus infinity and tap 0.
    Max,
    /// Writes to `y` the element that each window's tap names, or 0 for padding.
    Pick,
    /// Writes to each element of `x` the sum of `y` over the windows whose tap names it.
    Place,
    /// Writes each window's sum over its divisor to `y`.
    Average,
    /// Writes to each element of `x` the sum of `y` over its divisor, for the windows that hold it.
    Spread,
}

impl PoolPass {
    pub fn writes_x(self) -> bool {
        matches!(self, Self::Place | Self::Spread)
    }
}

/// The windows along one axis. Places count from the start of the padding.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Windows {
    /// The length of the axis in `x`.
    pub len: usize,
    /// Its length in `y`.
    pub count: usize,
    /// The most taps that a window has.
    pub size: usize,
    pub stride: usize,
    pub dilation: usize,
    /// On each side.
    pub padding: usize,
    /// Whether an average counts padding as zeros.
    pub counts_padding: bool,
    /// Whether window `i` is what overlaps the `i`-th of `count` equal parts of the axis. There is
    /// then no stride, dilation or padding.
    pub adaptive: bool,
}

impl Windows {
    /// From a window's first place to just past its last.
    pub fn extent(&self, window: usize) -> Range<usize> {
        if self.adaptive {
            return window * self.len / self.count..((window + 1) * self.len).div_ceil(self.count);
        }
        let start = window * self.stride;
        start..start + self.reach()
    }

    pub fn reach(&self) -> usize {
        (self.size - 1) * self.dilation + 1
    }

    /// The windows whose extent holds an index of `x`.
    pub fn around(&self, index: usize) -> Range<usize> {
        if self.adaptive {
            return index * self.count / self.len..((index + 1) * self.count).div_ceil(self.len);
        }
        let place = index + self.padding;
        let first = (place + 1).saturating_sub(self.reach()).div_ceil(self.stride);
        first..self.count.min(place / self.stride + 1)
    }

    /// This axis's factor in what an average divides by. There must be no dilation.
    pub fn divisor(&self, window: usize) -> usize {
        let Range { start, end } = self.extent(window);
        match self.counts_padding {
            true => end.min(self.len + 2 * self.padding) - start,
            false => end.min(self.len + self.padding) - start.max(self.padding),
        }
    }
}

/// Pools floats over the two middle axes of contiguous `[outer, height, width, inner]` operands:
/// the channels are part of `outer` or are `inner`. Sums go in row-major order.
pub(crate) struct Pool<'a> {
    pub pass: PoolPass,
    /// Along the height, and along the width.
    pub windows: [Windows; 2],
    pub x: &'a Operand,
    pub y: &'a Operand,
    /// `u8` or `i32`, like `y`: `row * windows[1].size + column` within each window. Averages have
    /// none.
    pub taps: Option<&'a Operand>,
}
