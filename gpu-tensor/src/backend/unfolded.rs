//! Convolution as matrix products, over any back end's own operations.
//!
//! The windows of `x` are unfolded into the columns of a matrix, as many at a time as the scratch
//! holds. Each pass is then one product of two of the weights, the columns and `y`.

use std::ops::Range;

use super::convolution::{Convolution, ConvolutionOperands, Pass, Steps};
use super::{Backend, Matmul, Operand};
use crate::error::Result;
use crate::layout::Layout;

/// The scratch for one position of `y`: its window of `x`, and its own channels.
fn position_bytes(convolution: &Convolution) -> usize {
    let elements = convolution.groups() * convolution.window_len() + convolution.y.shape[1];
    elements * convolution.dtype.size()
}

/// The least scratch that [`convolve`] can work in.
pub(super) fn least_scratch(convolution: &Convolution) -> usize {
    position_bytes(convolution)
}

/// The scratch in which [`convolve`] needs only one piece.
pub(super) fn most_scratch(convolution: &Convolution) -> usize {
    let positions = convolution.y.len() / convolution.y.shape[1];
    position_bytes(convolution).saturating_mul(positions)
}

/// Runs a pass that has no bias.
pub(super) fn convolve(
    backend: &mut dyn Backend,
    convolution: &Convolution,
    operands: &ConvolutionOperands<'_>,
) -> Result<()> {
    if convolution.pass == Pass::InputGradient {
        backend.fill(0.into(), operands.x)?;
    }
    let positions = operands.scratch.layout.len() / position_bytes(convolution);
    pieces(&convolution.y.shape, positions).enumerate().try_for_each(|(number, ranges)| {
        Piece { convolution, operands, ranges }.run(backend, number == 0)
    })
}

/// Cuts `y` into runs of at most `positions`: whole images, else whole rows, else parts of a row.
fn pieces(shape: &[usize], positions: usize) -> impl Iterator<Item = [Range<usize>; 3]> + use<> {
    let (batch, height, width) = (shape[0], shape[2], shape[3]);
    let cut = |len: usize, most: usize| {
        let step = len.div_ceil(len.div_ceil(most.max(1)));
        (0..len).step_by(step).map(move |start| start..len.min(start + step))
    };
    cut(batch, positions / (height * width)).flat_map(move |images| {
        cut(height, positions / width).flat_map(move |rows| {
            let images = images.clone();
            cut(width, positions).map(move |columns| [images.clone(), rows.clone(), columns])
        })
    })
}

struct Piece<'a> {
    convolution: &'a Convolution,
    operands: &'a ConvolutionOperands<'a>,
    /// The images, rows and columns of `y`.
    ranges: [Range<usize>; 3],
}

impl Piece<'_> {
    fn run(&self, backend: &mut dyn Backend, first: bool) -> Result<()> {
        let Convolution { pass, channels_last, tf32, .. } = *self.convolution;
        let (groups, window) = (self.convolution.groups(), self.convolution.window_len());
        let outputs = self.convolution.y.shape[1] / groups;
        let positions: usize = self.ranges.iter().map(Range::len).product();

        let weights = self.operands.w.view(|w| Layout {
            offset: w.offset,
            ..Layout::contiguous(&[groups, outputs, window])
        });
        let order = if channels_last { [0, 2, 1] } else { [0, 1, 2] };
        let columns = self.in_scratch(Layout::dense(&[groups, window, positions], &order), 0);

        // Channels-first images do not make one matrix between them, so they pass through a copy.
        let part = self.operands.y.view(|y| self.grouped(y, &self.ranges));
        let copy = (!channels_last && self.ranges[0].len() > 1)
            .then(|| self.in_scratch(Layout::contiguous(part.shape()), columns.layout.len()));
        let y = copy.as_ref().unwrap_or(&part).view(|y| Layout {
            shape: [groups, outputs, positions][..].into(),
            ..y.permute(&[0, 1, 4])
        });

        if let Some(copy) = copy.as_ref().filter(|_| pass != Pass::Forward) {
            backend.copy(&part, copy)?;
        }
        match pass {
            Pass::Forward => {
                self.unfold(backend)?;
                multiply(backend, [&weights, &columns, &y], false, tf32)?;
                copy.map_or(Ok(()), |copy| backend.copy(&copy, &part))
            }
            Pass::InputGradient => {
                multiply(backend, [&transposed(&weights), &y, &columns], false, tf32)?;
                self.taps().try_for_each(|(x, columns)| backend.add(&columns, &x))
            }
            Pass::WeightGradient => {
                self.unfold(backend)?;
                multiply(backend, [&y, &transposed(&columns), &weights], !first, tf32)
            }
        }
    }

    fn unfold(&self, backend: &mut dyn Backend) -> Result<()> {
        let whole = self.columns();
        if self.taps().map(|(x, _)| x.layout.len()).sum::<usize>() < whole.layout.len() {
            backend.fill(0.into(), &whole)?;
        }
        self.taps().try_for_each(|(x, columns)| backend.copy(&x, &columns))
    }

    /// `[group, input, image, row, column, tap's row, tap's column]`, with each window's elements
    /// in the order of the weights'.
    fn columns(&self) -> Operand {
        let (w, [images, rows, columns]) = (&self.convolution.w.shape, &self.ranges);
        let groups = self.convolution.groups();
        let shape = [groups, w[1], images.len(), rows.len(), columns.len(), w[2], w[3]];
        let order = match self.convolution.channels_last {
            true => [0, 2, 3, 4, 5, 6, 1],
            false => [0, 1, 5, 6, 2, 3, 4],
        };
        self.in_scratch(Layout::dense(&shape, &order), 0)
    }

    /// For each tap, the elements of `x` that it reads, and their places among the columns.
    fn taps(&self) -> impl Iterator<Item = (Operand, Operand)> {
        let (Convolution { x, w, steps, .. }, columns) = (self.convolution, self.columns());
        let images = self.grouped(x, &[self.ranges[0].clone(), 0..x.shape[2], 0..x.shape[3]]);
        (0..w.shape[2] * w.shape[3]).filter_map(move |tap| {
            let tap = [tap / w.shape[3], tap % w.shape[3]];
            let mut read = images.clone();
            let mut places = columns.layout.select(6, tap[1]).select(5, tap[0]);
            for (axis, steps) in steps.iter().enumerate() {
                let windows = &self.ranges[1 + axis];
                let (inside, start) = unpadded(steps, tap[axis], windows, x.shape[2 + axis])?;
                read = read.slice(3 + axis, start, inside.len(), steps.stride);
                places = places.narrow(3 + axis, inside.start - windows.start, inside.len());
            }
            Some((self.operands.x.view(|_| read), columns.view(|_| places)))
        })
    }

    /// Part of `x` or `y`, as `[group, channel, image, row, column]`.
    fn grouped(&self, layout: &Layout, ranges: &[Range<usize>; 3]) -> Layout {
        let groups = self.convolution.groups();
        let mut layout = layout.transpose(0, 1);
        layout.shape[0] /= groups;
        layout = layout.unsqueeze(0);
        layout.shape[0] = groups;
        let narrowed = |layout: Layout, (axis, range): (_, &Range<usize>)| {
            layout.narrow(axis, range.start, range.len())
        };
        (2..).zip(ranges).fold(layout, narrowed)
    }

    fn in_scratch(&self, layout: Layout, offset: usize) -> Operand {
        let (base, dtype) = (self.operands.scratch.base, self.convolution.dtype);
        Operand { base, dtype, layout: Layout { offset, ..layout } }
    }
}

/// Those of `windows` whose `tap` falls within an axis of `len`, and where the first one's falls.
fn unpadded(
    steps: &Steps,
    tap: usize,
    windows: &Range<usize>,
    len: usize,
) -> Option<(Range<usize>, usize)> {
    let reach = tap * steps.dilation;
    let first_at = |place: usize| place.saturating_sub(reach).div_ceil(steps.stride);
    let start = first_at(steps.pad_before).max(windows.start);
    let end = first_at(steps.pad_before + len).min(windows.end);
    (start < end).then(|| (start..end, start * steps.stride + reach - steps.pad_before))
}

fn transposed(matrices: &Operand) -> Operand {
    matrices.view(|layout| layout.transpose(1, 2))
}

/// `output (+)= a · b`, whichever way `output` lies.
fn multiply(
    backend: &mut dyn Backend,
    [a, b, output]: [&Operand; 3],
    accumulate: bool,
    tf32: bool,
) -> Result<()> {
    let [a, b, output] = &match output.layout.strides[2] {
        1 => [a, b, output].map(Operand::clone),
        _ => [b, a, output].map(transposed),
    };
    backend.matmul(&Matmul { a, b, bias: None, output, accumulate, tf32 })
}
