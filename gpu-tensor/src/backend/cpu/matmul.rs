//! Matrix products. `gemm` picks its kernel and its order of summation from the sizes that it is
//! given, so the output is cut into tiles by shape alone, and each runs on one thread.

use std::ops::Range;

use gemm::Parallelism;

use super::memory::{elements, pointer};
use super::number::Float;
use super::workers::Workers;
use crate::backend::{Matmul, RawTensor};

/// A tile's sides are multiples of this, which suits every kernel's register block.
const SIDE_STEP: usize = 48;
/// A tile with fewer multiplications is not worth halving.
const SMALL_TILE: usize = 1 << 21;

/// How many terms are summed before they are added to the output. `gemm` would take as many as fit the
/// cache, and over GPT-2's vocabulary that rounds away enough small ones to err ten times as much.
fn stretch(k: usize) -> usize {
    if k > 4096 { (k.isqrt() / 2).next_power_of_two().max(128) } else { k.max(1) }
}

/// The rows and columns of a tile. Each tile packs its inputs again, so the more tiles there
/// already are, the longer a side must be to be halved.
fn tile_shape(batch: usize, m: usize, n: usize, k: usize) -> (usize, usize) {
    let (mut rows, mut columns) = (m, n);
    loop {
        let longest_kept = match batch * m.div_ceil(rows) * n.div_ceil(columns) {
            0..2 => SIDE_STEP,
            2..8 => 128,
            8..32 => 320,
            _ => 1024,
        };
        if rows.max(columns) <= longest_kept || (rows * columns).saturating_mul(k) < SMALL_TILE {
            return (rows, columns);
        }
        let side = if rows > columns { &mut rows } else { &mut columns };
        *side = side.div_ceil(2).next_multiple_of(SIDE_STEP);
    }
}

pub(super) fn run<T: Float>(workers: &Workers, matmul: &Matmul<'_>) {
    let (shape, k) = (matmul.output.shape(), matmul.a.shape()[2]);
    let (batch, m, n) = (shape[0], shape[1], shape[2]);
    let (rows, columns) = tile_shape(batch, m, n, k);
    let (down, across) = (m.div_ceil(rows), n.div_ceil(columns));
    let cost = (rows * columns).saturating_mul(k) / 4 + (rows + columns) * k;
    workers.ranges(batch * down * across, cost, |tiles| {
        for tile in tiles {
            let (matrix, tile) = (tile / (down * across), tile % (down * across));
            let (row, column) = (tile / across * rows, tile % across * columns);
            let (rows, columns) = (row..m.min(row + rows), column..n.min(column + columns));
            // SAFETY: the tiles lie within the output, and do not overlap.
            unsafe { multiply_tile::<T>(matmul, matrix, rows, columns) };
        }
    });
}

/// # Safety
///
/// The tile must lie within the output, and no other thread may be using it.
unsafe fn multiply_tile<T: Float>(
    matmul: &Matmul<'_>,
    matrix: usize,
    rows: Range<usize>,
    columns: Range<usize>,
) {
    let Matmul { a, b, bias, output, accumulate, .. } = *matmul;
    let at = |operand: &RawTensor, row: usize, column: usize| {
        let strides = &operand.layout.strides;
        let offset = matrix * strides[0] + row * strides[1] + column * strides[2];
        pointer::<T>(operand.address()).wrapping_add(offset)
    };
    let stride = |operand: &RawTensor, axis: usize| operand.layout.strides[axis] as isize;

    if let Some(bias) = bias {
        let bias = &elements::<T>(bias)[columns.clone()];
        for row in rows.clone() {
            // SAFETY: a row of the tile is contiguous, and is the caller's alone.
            let row = unsafe {
                std::slice::from_raw_parts_mut(at(output, row, columns.start), bias.len())
            };
            if accumulate {
                row.iter_mut().zip(bias).for_each(|(value, &bias)| *value = value.add(bias));
            } else {
                row.copy_from_slice(bias);
            }
        }
    }
    let k = a.shape()[2];
    for first in (0..k.max(1)).step_by(stretch(k)) {
        // SAFETY: the engine vouches for the operands, whose own strides these are.
        unsafe {
            gemm::gemm(
                rows.len(),
                columns.len(),
                stretch(k).min(k - first),
                at(output, rows.start, columns.start),
                1,
                stride(output, 1),
                first > 0 || accumulate || bias.is_some(),
                at(a, rows.start, first),
                stride(a, 2),
                stride(a, 1),
                at(b, first, columns.start),
                stride(b, 2),
                stride(b, 1),
                T::ONE,
                T::ONE,
                false,
                false,
                false,
                Parallelism::None,
            );
        }
    }
}
