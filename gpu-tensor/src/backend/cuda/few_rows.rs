//! `f32` products of a few rows and a large matrix, as when a small batch meets a wide layer.

use bytemuck::{Pod, Zeroable};
use cuda_sys::Architecture;

use super::{Cuda, Grid, Written, lies_in_fours};
use crate::backend::{Matmul, RawTensor};
use crate::base::{DType, Result};

/// As in `few_rows.cu`.
const THREADS: usize = 256;
const COLUMNS: usize = 32;
const STRETCH: usize = 128;
const STAGES: usize = 4;
/// More would not fit in a thread's registers.
const MAX_ROWS: usize = 56;
/// With more rows in TF32, or fewer terms, the library is as quick on an H200.
const MAX_TF32_ROWS: usize = 32;
const MIN_TERMS: usize = 256;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Arguments {
    /// The address and the pitch of each.
    a_b_output: [[u64; 2]; 3],
    bias: u64,
    m_n_k_accumulate: [u32; 4],
}

#[derive(Clone, Copy)]
pub(super) struct FewRows {
    rows: usize,
    tf32: bool,
    along_k: bool,
}

impl FewRows {
    /// The kernel for a product, if it suits the product and the card.
    pub fn of(cuda: &Cuda, matmul: &Matmul<'_>) -> Option<Self> {
        let Matmul { a, b, output, tf32, .. } = *matmul;
        let (&[1, m @ 1..=MAX_ROWS, n], k @ MIN_TERMS..) = (output.shape(), a.shape()[2]) else {
            return None;
        };
        let along_k = lies_in_fours(b, 1);
        let can_run = a.dtype == DType::F32
            && lies_in_fours(a, 2)
            && (along_k || lies_in_fours(b, 2))
            && output.layout.strides[2] == 1
            && n.is_multiple_of(4)
            && n.max(k) < 1 << 31;
        // A multiprocessor holds one block, and few may be left idle.
        let (blocks, room) = (n.div_ceil(COLUMNS), cuda.stream().context().multiprocessors());
        let fills = 10 * blocks >= 7 * blocks.next_multiple_of(room as usize);
        let pays = fills && (!tf32 || m <= MAX_TF32_ROWS);
        Self::new(m, tf32, along_k, cuda.architecture).filter(|_| can_run && pays)
    }

    fn new(m: usize, tf32: bool, along_k: bool, card: &Architecture) -> Option<Self> {
        let kernel = Self { rows: m.next_multiple_of(if tf32 { 8 } else { 4 }), tf32, along_k };
        (card.has_bf16_and_tf32 && kernel.shared_bytes() <= card.shared_bytes).then_some(kernel)
    }

    /// The stages, in whose place the sums later fit.
    fn shared_bytes(self) -> u32 {
        let pitch = STRETCH + if self.tf32 { 16 } else { 4 };
        (STAGES * (self.rows * pitch + STRETCH * (COLUMNS + 8)) * size_of::<f32>()) as u32
    }

    fn kernel(self) -> Written {
        Written::new(gpu_kernels::FEW_ROWS, "few_rows", DType::F32)
            .constant("ROWS", self.rows)
            .constant("TF32", self.tf32.into())
            .constant("ALONG_K", self.along_k.into())
            .shared_bytes(self.shared_bytes())
    }

    pub fn launch(self, cuda: &mut Cuda, matmul: &Matmul<'_>) -> Result<()> {
        let Matmul { a, b, bias, output, accumulate, .. } = *matmul;
        let (m, n, k) = (output.shape()[1], output.shape()[2], a.shape()[2]);
        let arguments = Arguments {
            a_b_output: [(a, 1), (b, 1 + usize::from(self.along_k)), (output, 1)]
                .map(|(matrix, lines)| [matrix.address(), matrix.layout.strides[lines] as u64]),
            bias: bias.map_or(0, RawTensor::address),
            m_n_k_accumulate: [m, n, k, accumulate.into()].map(|number| number as u32),
        };
        let blocks = n.div_ceil(COLUMNS);
        let grid = Grid { shared_bytes: self.shared_bytes(), ..Grid::new(blocks, THREADS) };
        // SAFETY: these are the arguments of `few_rows.cu`, which stays within the matrices.
        unsafe { cuda.launch(self.kernel(), grid, &arguments) }
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_compiles_few_rows_for_each_card_that_takes_them() {
    for (turn, arch) in cuda_sys::testing::architectures().into_iter().enumerate() {
        let kernel = FewRows::new(7, turn % 2 == 0, turn % 3 == 0, Architecture::of(arch));
        assert_eq!(kernel.is_some(), arch >= 80);
        kernel.inspect(|it| it.kernel().assert_compiles_for::<Arguments>(arch));
    }
}
