//! Convolution as matrix products, over any back end's own operations.
//!
//! The windows of `x` are unfolded into the columns of a matrix, as many at a time as the scratch
//! holds. Each pass is then one product of two of the weights, the columns and `y`.

use std::ops::Range;

use super::{ConvAxis, Convolution, Job, Pass};
use crate::backend::{Backend, Matmul, RawTensor};
use crate::base::{Layout, Result, dims};

/// Matrices have a multiple of this many positions, which the library's quick kernels need, even
/// when a sum over them is cut into slices.
const PITCH: usize = 32;

/// Some windows of some images, and the matrix that holds them.
pub(super) struct Windows {
    /// `[group, input, image, height, width]`
    pub images: RawTensor,
    /// `[group, input, image, window's row, window's column, tap's row, tap's column]`
    pub columns: RawTensor,
    pub steps: [ConvAxis; 2],
    /// The row and the column of the first window.
    pub first: [usize; 2],
}

/// What a back end needs beyond its usual operations.
pub(super) trait Unfolds: Backend {
    /// Copies from the images to the columns, with zeros for the padding.
    fn unfold(&mut self, windows: &Windows) -> Result<()>;
    /// Adds the columns to the images, tap by tap.
    fn fold(&mut self, windows: &Windows) -> Result<()>;
}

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
    position_bytes(convolution).saturating_mul(positions.next_multiple_of(PITCH))
}

/// Runs a pass that has no bias.
pub(super) fn convolve(backend: &mut dyn Unfolds, job: &Job<'_>) -> Result<()> {
    let convolution = job.convolution;
    if convolution.pass == Pass::InputGradient {
        backend.fill(0.into(), job.x)?;
    }
    let positions = job.scratch.layout.len() / position_bytes(convolution);
    pieces(&convolution.y.shape, positions).enumerate().try_for_each(|(number, ranges)| {
        let used: usize = ranges.iter().map(Range::len).product();
        let pitch = used.next_multiple_of(PITCH).min(positions);
        Piece { job, ranges, pitch }.run(backend, number == 0)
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
    job: &'a Job<'a>,
    /// The images, rows and columns of `y`.
    ranges: [Range<usize>; 3],
    /// How many positions the matrices in the scratch have room for.
    pitch: usize,
}

impl Piece<'_> {
    fn run(&self, backend: &mut dyn Unfolds, first: bool) -> Result<()> {
        let Convolution { pass, channels_last, tf32, .. } = *self.job.convolution;
        let (groups, window) = (self.job.convolution.groups(), self.job.convolution.window_len());
        let outputs = self.job.convolution.y.shape[1] / groups;
        let positions: usize = self.ranges.iter().map(Range::len).product();

        let weights = self.job.w.view(|w| Layout {
            offset: w.offset,
            ..Layout::contiguous(&[groups, outputs, window])
        });
        let order = if channels_last { [0, 2, 1] } else { [0, 1, 2] };
        let room = Layout::dense(&[groups, window, self.pitch], &order);
        let windows = &self.windows(&self.in_scratch(room.narrow(2, 0, positions), 0));

        // Channels-first images do not make one matrix between them, so they pass through a copy.
        let part = self.job.y.view(|y| self.grouped(y, &self.ranges));
        let copy = (!channels_last && self.ranges[0].len() > 1).then(|| {
            let mut layout = Layout::contiguous(part.shape());
            layout.strides[..2].copy_from_slice(&[outputs * self.pitch, self.pitch]);
            self.in_scratch(layout, room.len())
        });
        // Both matrices then have spare positions to multiply. Only a sum over them needs those cleared.
        let multiplied = if copy.is_some() { self.pitch } else { positions };
        if pass == Pass::WeightGradient && multiplied > positions {
            let both = Layout::contiguous(&[groups * (window + outputs), self.pitch]);
            let spare = both.narrow(1, positions, multiplied - positions);
            backend.fill(0.into(), &self.in_scratch(spare, positions))?;
        }
        let columns = self.in_scratch(room.narrow(2, 0, multiplied), 0);
        let y = copy.as_ref().unwrap_or(&part).view(|y| Layout {
            shape: dims(&[groups, outputs, multiplied]),
            ..y.permute(&[0, 1, 4])
        });

        if let Some(copy) = copy.as_ref().filter(|_| pass != Pass::Forward) {
            backend.copy(&part, copy)?;
        }
        match pass {
            Pass::Forward => {
                backend.unfold(windows)?;
                multiply(backend, [&weights, &columns, &y], false, tf32)?;
                copy.map_or(Ok(()), |copy| backend.copy(&copy, &part))
            }
            Pass::InputGradient => {
                multiply(backend, [&transposed(&weights), &y, &columns], false, tf32)?;
                backend.fold(windows)
            }
            Pass::WeightGradient => {
                backend.unfold(windows)?;
                multiply(backend, [&y, &transposed(&columns), &weights], !first, tf32)
            }
        }
    }

    /// The windows as `columns` holds them, each with its elements in the order of the weights'.
    fn windows(&self, columns: &RawTensor) -> Windows {
        let (Convolution { x, w, steps, channels_last, .. }, [images, down, across]) =
            (self.job.convolution, &self.ranges);
        let (groups, taps) = (columns.shape()[0], [w.shape[2], w.shape[3]]);
        let (window, positions) =
            ([w.shape[1], taps[0], taps[1]], self.ranges.clone().map(|range| range.len()));
        let inside = Layout::dense(&window, if *channels_last { &[1, 2, 0] } else { &[0, 1, 2] });
        let (among, apart) = (Layout::contiguous(&positions), &columns.layout.strides);
        let axis =
            |of: &Layout, axis: usize, step: usize| (of.shape[axis], of.strides[axis] * step);
        let axes = [(groups, apart[0]), axis(&inside, 0, apart[1])]
            .into_iter()
            .chain((0..3).map(|index| axis(&among, index, apart[2])))
            .chain((1..3).map(|index| axis(&inside, index, apart[1])));
        let (shape, strides) = axes.unzip();
        let whole = [images.clone(), 0..x.shape[2], 0..x.shape[3]];
        Windows {
            images: self.job.x.view(|x| self.grouped(x, &whole)),
            columns: columns.view(|matrix| Layout { shape, strides, offset: matrix.offset }),
            steps: *steps,
            first: [down.start, across.start],
        }
    }

    /// Part of `x` or `y`, as `[group, channel, image, row, column]`.
    fn grouped(&self, layout: &Layout, ranges: &[Range<usize>; 3]) -> Layout {
        let groups = self.job.convolution.groups();
        let mut layout = layout.transpose(0, 1);
        layout.shape[0] /= groups;
        layout = layout.unsqueeze(0);
        layout.shape[0] = groups;
        let narrowed = |layout: Layout, (axis, range): (_, &Range<usize>)| {
            layout.narrow(axis, range.start, range.len())
        };
        (2..).zip(ranges).fold(layout, narrowed)
    }

    fn in_scratch(&self, layout: Layout, offset: usize) -> RawTensor {
        let (base, dtype) = (self.job.scratch.base, self.job.convolution.dtype);
        RawTensor { base, dtype, layout: Layout { offset, ..layout } }
    }
}

fn transposed(matrices: &RawTensor) -> RawTensor {
    matrices.view(|layout| layout.transpose(1, 2))
}

/// `output (+)= a · b`, whichever way `output` lies.
fn multiply(
    backend: &mut dyn Backend,
    [a, b, output]: [&RawTensor; 3],
    accumulate: bool,
    tf32: bool,
) -> Result<()> {
    let [a, b, output] = &match output.layout.strides[2] {
        1 => [a, b, output].map(RawTensor::clone),
        _ => [b, a, output].map(transposed),
    };
    backend.matmul(&Matmul { a, b, bias: None, output, accumulate, tf32 })
}
