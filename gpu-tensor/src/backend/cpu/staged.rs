//! Kernels on `bf16`: those for `f32`, run on widened copies of a piece at a time.
//!
//! Like the buffers that a matrix product packs into, the copies are the host's own memory.

use super::Cpu;
use crate::backend::pooling::Pool;
use crate::backend::{Backend, CrossEntropy, Matmul, Operand, Rows};
use crate::dtype::DType;
use crate::error::Result;
use crate::layout::Layout;

/// The side of a tile of a product. A piece of anything else has about as many elements as a tile.
const SIDE: usize = 512;

/// A piece of an operand, as a kernel for `f32` takes it.
struct Staged {
    piece: Operand,
    /// The piece itself, unless that is `bf16`.
    wide: Operand,
    _copy: Vec<f32>,
}

impl Staged {
    /// `ranges` are the start and the greatest length of the piece along some axes.
    fn output(whole: &Operand, ranges: &[(usize, usize)]) -> Self {
        let narrowed = |layout: Layout, (axis, &(start, len)): (usize, &(usize, usize))| {
            layout.narrow(axis, start, len.min(layout.shape[axis] - start))
        };
        let piece = whole.view(|layout| ranges.iter().enumerate().fold(layout.clone(), narrowed));
        if piece.dtype != DType::Bf16 {
            return Self { wide: piece.clone(), piece, _copy: Vec::new() };
        }
        let mut copy = vec![0f32; piece.layout.len()];
        let layout = match piece.layout.strides[..] {
            // Transposed matrices stay so.
            [_, 1, (2..)] => Layout::dense(piece.shape(), &[0, 2, 1]),
            _ => Layout::contiguous(piece.shape()),
        };
        let base = copy.as_mut_ptr().expose_provenance() as u64;
        Self { piece, wide: Operand { base, dtype: DType::F32, layout }, _copy: copy }
    }

    fn input(cpu: &mut Cpu, whole: &Operand, ranges: &[(usize, usize)]) -> Result<Self> {
        let staged = Self::output(whole, ranges);
        <dyn Backend>::copy(cpu, &staged.piece, &staged.wide)?;
        Ok(staged)
    }

    fn store(self, cpu: &mut Cpu) -> Result<()> {
        <dyn Backend>::copy(cpu, &self.wide, &self.piece)
    }
}

/// Cuts an axis into starts and lengths.
fn cut(len: usize, step: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..len).step_by(step).map(move |start| (start, step))
}

/// Cuts the first axis of a contiguous operand.
fn pieces(operand: &Operand) -> impl Iterator<Item = [(usize, usize); 1]> {
    let rows = operand.shape()[0];
    cut(rows, (SIDE * SIDE).div_ceil(operand.layout.len() / rows)).map(|range| [range])
}

pub(super) fn matmul(cpu: &mut Cpu, matmul: &Matmul<'_>) -> Result<()> {
    let [batch, m, n] = [0, 1, 2].map(|axis| matmul.output.shape()[axis]);
    let k = matmul.a.shape()[2];
    for matrices in cut(batch, (SIDE * SIDE).div_ceil(m * k + k * n + m * n)) {
        for (rows, columns) in cut(m, SIDE).flat_map(|rows| cut(n, SIDE).map(move |at| (rows, at)))
        {
            let tile = [matrices, rows, columns];
            let sums = match matmul.accumulate {
                true => Staged::input(cpu, matmul.output, &tile)?,
                false => Staged::output(matmul.output, &tile),
            };
            let bias = matmul.bias.map(|bias| Staged::input(cpu, bias, &[columns])).transpose()?;
            for terms @ (start, _) in cut(k, SIDE) {
                let a = Staged::input(cpu, matmul.a, &[matrices, rows, terms])?;
                let b = Staged::input(cpu, matmul.b, &[matrices, terms, columns])?;
                cpu.matmul(&Matmul {
                    a: &a.wide,
                    b: &b.wide,
                    bias: bias.as_ref().filter(|_| start == 0).map(|bias| &bias.wide),
                    output: &sums.wide,
                    accumulate: matmul.accumulate || start > 0,
                    ..*matmul
                })?;
            }
            sums.store(cpu)?;
        }
    }
    Ok(())
}

pub(super) fn pool(cpu: &mut Cpu, pool: &Pool<'_>) -> Result<()> {
    let (input, output) = if pool.pass.writes_x() { (pool.y, pool.x) } else { (pool.x, pool.y) };
    pieces(pool.x).try_for_each(|planes| {
        let (input, output) =
            (Staged::input(cpu, input, &planes)?, Staged::output(output, &planes));
        let (x, y) = if pool.pass.writes_x() { (&output, &input) } else { (&input, &output) };
        let taps = pool.taps.map(|taps| Staged::output(taps, &planes).piece);
        cpu.pool(&Pool { x: &x.wide, y: &y.wide, taps: taps.as_ref(), ..*pool })?;
        output.store(cpu)
    })
}

pub(super) fn softmax(cpu: &mut Cpu, rows: &Rows<'_>, log: bool) -> Result<()> {
    pieces(rows.input).try_for_each(|piece| {
        let input = Staged::input(cpu, rows.input, &piece)?;
        let output = &Staged::output(rows.output, &piece).piece;
        cpu.softmax(&Rows { input: &input.wide, output }, log)
    })
}

pub(super) fn cross_entropy(cpu: &mut Cpu, whole: &CrossEntropy<'_>) -> Result<()> {
    pieces(whole.logits).try_for_each(|rows| {
        let logits = Staged::input(cpu, whole.logits, &rows)?;
        let [targets, loss, max, log_sum] = &[whole.targets, whole.loss, whole.max, whole.log_sum]
            .map(|operand| Staged::output(operand, &rows).piece);
        let logits = &logits.wide;
        cpu.cross_entropy(&CrossEntropy { logits, targets, loss, max, log_sum, ..*whole })
    })
}
