//! Small `f32` products with one very short side, for which the library's tiles are mostly empty.

use bytemuck::{Pod, Zeroable};

use super::{Cuda, Grid, WARP, Written, lies_in_fours};
use crate::backend::{Matmul, RawTensor};
use crate::base::{DType, Result};

/// As in `thin_matmul.cu`.
const THREADS: usize = 128;
const MAX_SHORT: usize = 16;
const ROWS_PER_THREAD: usize = 4;
/// These kernels start sooner than the library's, but reuse little of what they load. The limits are
/// where the library catches up on an H100, in `f32` and TF32, in a sweep of each side from 2 up to
/// thousands: in results for short sums, and in results, products and terms for few results.
const MAX_SHORT_SUMS: usize = 1 << 19;
const MAX_FEW_RESULTS: usize = 1 << 13;
const MAX_FEW_PRODUCTS: usize = 1 << 25;
const MAX_FEW_TERMS: usize = 1 << 15;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Matrix {
    at: u64,
    strides: [u32; 2],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Arguments {
    a_b_output: [Matrix; 3],
    bias: u64,
    m_n_k: [u32; 3],
    accumulate: u32,
}

#[derive(Clone, Copy)]
pub(super) enum Thin {
    FewResults,
    ShortSums,
}

impl Thin {
    /// The kernel that suits a product, if one does.
    pub fn of(matmul: &Matmul<'_>) -> Option<Self> {
        let Matmul { a, b, bias, output, .. } = *matmul;
        let (&[1, m, n], k) = (output.shape(), a.shape()[2]) else { return None };
        let plain =
            |operand: &RawTensor| operand.dtype == DType::F32 && operand.layout.span() < 1 << 31;
        let few = m * n <= MAX_FEW_RESULTS && m * n * k <= MAX_FEW_PRODUCTS && k <= MAX_FEW_TERMS;
        let thin = match k <= MAX_SHORT {
            true => (m * n.next_multiple_of(THREADS) <= MAX_SHORT_SUMS).then_some(Self::ShortSums),
            false => {
                (few && lies_in_fours(a, 2) && lies_in_fours(b, 1)).then_some(Self::FewResults)
            }
        };
        thin.filter(|_| [a, b, output].into_iter().chain(bias).all(plain))
    }
}

impl Cuda {
    pub(super) fn launch_thin_matmul(&mut self, thin: Thin, matmul: &Matmul<'_>) -> Result<()> {
        let Matmul { a, b, bias, output, accumulate, .. } = *matmul;
        let (m, n, k) = (output.shape()[1], output.shape()[2], a.shape()[2]);
        let arguments = Arguments {
            a_b_output: [a, b, output].map(|matrix| Matrix {
                at: matrix.address(),
                strides: [1, 2].map(|axis| matrix.layout.strides[axis] as u32),
            }),
            bias: bias.map_or(0, RawTensor::address),
            m_n_k: [m, n, k].map(|size| size as u32),
            accumulate: accumulate.into(),
        };
        let (entry, blocks) = match thin {
            Thin::FewResults => ("few_results", [(WARP * m * n).div_ceil(THREADS), 1]),
            Thin::ShortSums => ("short_sums", [m.div_ceil(ROWS_PER_THREAD), n.div_ceil(THREADS)]),
        };
        let kernel = Written::new(gpu_kernels::THIN_MATMUL, entry, DType::F32);
        let grid = Grid { blocks, threads: THREADS, shared_bytes: 0 };
        // SAFETY: these are the arguments of `thin_matmul.cu`, which stays within the matrices.
        unsafe { self.launch(kernel, grid, &arguments) }
    }
}
