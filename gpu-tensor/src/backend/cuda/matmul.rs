//! Matrix products, by cuBLASLt.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use cuda_sys::Context;
use cuda_sys::cublaslt::{self, Handle, Matrix, Operands, Plan};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::few_rows::FewRows;
use super::thin_matmul::Thin;
use super::{Cuda, WORKSPACE_BYTES, element};
use crate::backend::program::{Binary, Operation, Program};
use crate::backend::{Backend, Matmul, RawTensor, widened_matmul};
use crate::base::{DType, Layout, Result};

/// Past this many plans, they are all forgotten, so that ever new shapes cannot fill the host.
const MAX_PLANS: usize = 4096;
/// Some of the library's kernels put the batch on an axis of the grid that has this limit.
const MAX_BATCH: usize = 65_535;

/// The side of the library's tiles for small results, and how many of them keep a large card busy.
const TILE: usize = 64;
const BUSY_TILES: usize = 256;
/// The most parts of a product that one map adds up.
const MAX_ADDED: usize = 8;
/// The end of the workspace, which holds that many tiles of `f64`, or twice as many of `f32`.
const PARTS_BYTES: usize = BUSY_TILES * TILE * TILE * size_of::<f64>();
/// The end of the workspace, when it holds a widened product's three tiles of 1024 by 1024.
const WIDENED_BYTES: usize = 3 * 1024 * 1024 * size_of::<f32>();

#[derive(Default)]
pub(super) struct Blas {
    /// Each with its name in the queue.
    plans: FxHashMap<cublaslt::Matmul, (u64, Result<Arc<Plan>, cuda_sys::Error>)>,
    handle: Option<Arc<Handle>>,
}

impl Blas {
    pub fn handle(&mut self, context: &Context) -> Result<Arc<Handle>> {
        if let Some(handle) = &self.handle {
            return Ok(Arc::clone(handle));
        }
        Ok(Arc::clone(self.handle.insert(Arc::new(Handle::new(context)?))))
    }
}

/// The transpose of each row-major matrix of `operand`, which is what a column-major library sees.
fn describe(operand: &RawTensor) -> Matrix {
    let (shape, strides) = (operand.shape(), &operand.layout.strides);
    let (rows, columns) = (shape[1], shape[2]);
    let by_rows = (columns == 1 || strides[2] == 1) && (rows == 1 || strides[1] >= columns);
    let leading = match by_rows {
        true if rows == 1 => columns,
        true => strides[1],
        false if columns == 1 => rows,
        false => strides[2],
    };
    let batch_stride = if shape[0] > 1 { strides[0] } else { 0 };
    // Blocks start at multiples of 256, so alignment follows from the layout and not the address.
    let bytes = (operand.layout.offset | batch_stride) * operand.dtype.size();
    let alignment =
        if bytes.is_multiple_of(256) { 256 } else { 1 << (bytes | 16).trailing_zeros() };
    Matrix { transposed: !by_rows, leading, batch_stride, alignment }
}

/// Into how many slices to cut the shared axis. A small result with a long shared axis has too few
/// tiles to fill the card, and the library's own splitting is slow. Slices of `bf16` would round.
fn splits(matmul: &Matmul<'_>) -> usize {
    let rounds = matmul.a.dtype == DType::Bf16;
    let (&[1, m, n], &[_, _, k], false) = (matmul.output.shape(), matmul.a.shape(), rounds) else {
        return 1;
    };
    let tiles = m.div_ceil(TILE) * n.div_ceil(TILE);
    // A multiprocessor holds only one block of a tensor-core kernel, which is quick but slow to start.
    let (busy, shortest) =
        if matmul.tf32 { (BUSY_TILES / 2, 3 * TILE) } else { (BUSY_TILES, TILE) };
    let suits = |&splits: &usize| {
        tiles * splits <= busy && k.is_multiple_of(4 * splits) && k / splits >= shortest
    };
    match k {
        512..=8192 => [MAX_ADDED, MAX_ADDED / 2].into_iter().find(suits),
        // Each slice of a TF32 product is long enough to pay for a tile four times as large.
        8193.. if matmul.tf32 => [256, 128, 64, 32, 16, 8].into_iter().find(|splits| {
            tiles * splits <= 2 * BUSY_TILES && k.is_multiple_of(4 * splits) && k / splits >= 1024
        }),
        8193.. if !matmul.tf32 => {
            [256, 128, 64, 32, 16].into_iter().filter(|splits| k / splits >= 256).find(suits)
        }
        _ => None,
    }
    .unwrap_or(1)
}

impl Cuda {
    pub(super) fn launch_matmul(&mut self, matmul: &Matmul<'_>) -> Result<()> {
        let Matmul { a, b, output, .. } = *matmul;
        let batch = output.shape()[0];
        if batch > MAX_BATCH {
            return (0..batch).step_by(MAX_BATCH).try_for_each(|start| {
                let part = |whole: &RawTensor| {
                    whole.view(|layout| layout.narrow(0, start, MAX_BATCH.min(batch - start)))
                };
                let [a, b, output] = &[a, b, output].map(part);
                self.launch_matmul(&Matmul { a, b, output, ..*matmul })
            });
        }

        if let Some(thin) = Thin::of(matmul) {
            return self.launch_thin_matmul(thin, matmul);
        }
        if a.dtype == DType::Bf16 && !self.architecture.has_bf16_and_tf32 {
            return self.multiply_widened(matmul);
        }
        let tf32 = matmul.tf32 && a.dtype == DType::F32 && self.architecture.has_bf16_and_tf32;
        let matmul = &Matmul { tf32, ..*matmul };
        if let Some(kernel) = FewRows::of(self, matmul) {
            return kernel.launch(self, matmul);
        }
        match splits(matmul) {
            1 => self.call_library(matmul, WORKSPACE_BYTES),
            splits => self.multiply_in_parts(matmul, splits),
        }
    }

    fn multiply_widened(&mut self, matmul: &Matmul<'_>) -> Result<()> {
        let for_library = WORKSPACE_BYTES - WIDENED_BYTES;
        let layout = Layout::line(WIDENED_BYTES / size_of::<f32>());
        let scratch = &self.in_workspace(for_library, DType::F32, layout);
        let tile = widened_matmul::largest_tile(matmul, scratch.layout.len() / 3);
        widened_matmul::multiply(self, matmul, tile, scratch, |cuda, tile| {
            cuda.call_library(tile, for_library)
        })
    }

    /// Multiplies slices of the shared axis as one batch, then adds up the products in order.
    fn multiply_in_parts(&mut self, matmul: &Matmul<'_>, splits: usize) -> Result<()> {
        let Matmul { a, b, bias, output, accumulate, .. } = *matmul;
        let sliced = |whole: &RawTensor, axis: usize| {
            let mut slices = whole.clone();
            let Layout { shape, strides, .. } = &mut slices.layout;
            shape[axis] /= splits;
            (shape[0], strides[0]) = (splits, shape[axis] * strides[axis]);
            slices
        };
        let layout = Layout::contiguous(&[splits, output.shape()[1], output.shape()[2]]);
        let products = &self.in_workspace(WORKSPACE_BYTES - PARTS_BYTES, output.dtype, layout);
        let (a, b) = (&sliced(a, 2), &sliced(b, 1));
        let parts = Matmul { a, b, bias: None, output: products, accumulate: false, ..*matmul };
        self.call_library(&parts, WORKSPACE_BYTES - PARTS_BYTES)?;

        let mut terms: SmallVec<[RawTensor; 10]> = if splits <= MAX_ADDED {
            (0..splits).map(|part| products.view(|all| all.narrow(0, part, 1))).collect()
        } else {
            let bytes = output.layout.len() * output.dtype.size();
            let at = WORKSPACE_BYTES - PARTS_BYTES - bytes.next_multiple_of(256);
            let sum = self.in_workspace(at, output.dtype, Layout::contiguous(output.shape()));
            self.sum_copies(products, &sum)?;
            [sum].into_iter().collect()
        };
        terms.extend(accumulate.then(|| output.clone()));
        terms.extend(bias.map(|bias| bias.view(|row| row.broadcast(output.shape()))));
        let mut program = Program::identity(terms.iter().map(|term| term.dtype));
        let loaded = std::mem::take(&mut program.code.results);
        let sum = loaded[1..].iter().fold(loaded[0], |sum, &term| {
            program.push(Operation::Binary(Binary::Add, sum, term), output.dtype)
        });
        program.output(sum, output.dtype);
        self.evaluate(&program, &terms, std::slice::from_ref(output))
    }

    /// The library may use the first `workspace_bytes` of the workspace.
    fn call_library(&mut self, matmul: &Matmul<'_>, workspace_bytes: usize) -> Result<()> {
        let Matmul { a, b, bias, output, accumulate, tf32 } = *matmul;
        // In column-major terms, the output's transpose is that of `b` times that of `a`.
        let result = describe(output);
        let key = cublaslt::Matmul {
            m: output.shape()[2],
            n: output.shape()[1],
            k: a.shape()[2],
            batch: output.shape()[0],
            a: describe(b),
            b: describe(a),
            c: result,
            d: result,
            element: element(a.dtype),
            f32_result: a.dtype != output.dtype,
            tf32: tf32 && a.dtype == DType::F32,
            bias: bias.is_some(),
            workspace_bytes,
        };
        let (handle, plans) =
            (self.blas.handle(self.queue.stream().context())?, &mut self.blas.plans);
        let flops = 2.0 * output.layout.len() as f64 * key.k as f64;
        if plans.len() >= MAX_PLANS {
            plans.clear();
        }
        let (name, plan) = match plans.entry(key) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                let plan = handle.plan(new.key()).map(Arc::new);
                new.insert((self.queue.name_plan(), plan))
            }
        };
        let plan = match (plan, bias) {
            (Ok(plan), _) => Arc::clone(plan),
            // The library has no epilogue for some types and layouts.
            (Err(cuda_sys::Error::Unsupported(_)), Some(bias)) if !accumulate => {
                self.copy(&bias.view(|row| row.broadcast(output.shape())), output)?;
                return self.launch_matmul(&Matmul { bias: None, accumulate: true, ..*matmul });
            }
            // Nor does it promise a kernel for `bf16` in every layout on every card.
            (Err(cuda_sys::Error::Unsupported(_)), _) if a.dtype == DType::Bf16 => {
                return self.multiply_widened(matmul);
            }
            (Err(error), _) => return Err(error.clone().into()),
        };
        let operands = Operands {
            a: b.address(),
            b: a.address(),
            c: output.address(),
            d: output.address(),
            bias: bias.map_or(0, RawTensor::address),
            workspace: self.workspace,
            alpha: 1.0,
            beta: f64::from(u8::from(accumulate)),
        };
        let Operands { a, b, d, bias, workspace, .. } = operands;
        let addresses = [a, b, d, bias, workspace, accumulate.into()];
        // SAFETY: the plan describes these operands, which the engine vouches for.
        self.queue.call(*name, &addresses, flops, move |stream| unsafe {
            handle.run(&plan, stream, operands)
        })
    }
}
