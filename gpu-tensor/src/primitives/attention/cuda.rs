//! The kernels for `bf16`, on cards whose tensor cores take it.

use bytemuck::{Pod, Zeroable};
use cuda_sys::Architecture;

use super::{Dropout, Job};
use crate::backend::RawTensor;
use crate::backend::cuda::{Cuda, Grid, Written};
use crate::base::{DType, Result};

const MAX_SIZE: usize = 256;

/// As in `attention.cu`.
#[derive(Clone, Copy, PartialEq)]
enum Pass {
    Forward,
    ForQueries,
    ForKeys,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Heads {
    data: u64,
    steps: [usize; 3],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Arguments {
    held: [Heads; 2],
    swept: [Heads; 2],
    results: [Heads; 2],
    log_sums_dots: [u64; 2],
    spans: u64,
    spans_step: usize,
    mask: u64,
    mask_steps: [usize; 4],
    seed_draw_base: [u64; 3],
    heads_group_queries_keys_size_tiles: [u32; 6],
    scale: f32,
    kept_scale: f32,
    threshold: u32,
    padding: u32,
}

pub(super) fn can_run(cuda: &Cuda, job: &Job<'_>) -> bool {
    let size = job.query.shape()[3];
    cuda.architecture.has_bf16_and_tf32
        && job.query.dtype == DType::Bf16
        && size == job.value.shape()[3]
        && size <= MAX_SIZE
}

/// How a pass is cut up for a card.
struct Tiling {
    pass: Pass,
    /// That of a head, filled out.
    size: usize,
    rows: usize,
    columns: usize,
    /// Those that must fit on a multiprocessor.
    blocks: usize,
    wgmma: bool,
}

impl Tiling {
    fn new(pass: Pass, size: usize, card: &Architecture) -> Self {
        let (size, wgmma) = (size.next_power_of_two().max(64), card.has_wgmma());
        // Small blocks, of which several share a multiprocessor, hide each other's softmax. The
        // `attention` workload sets these, on an H200.
        let first = match (pass, size) {
            (Pass::Forward, 64) => [64, 64, 4],
            (_, 64) => [64, 64, 3],
            (Pass::Forward, 128) if wgmma => [128, 64, 2],
            (_, 128) => [64, 64, 2],
            _ => [128, 64, 1],
        };
        let smaller = [[64, 64, 1], [64, 32, 1], [64, 16, 1]];
        let tiling =
            |[rows, columns, blocks]: [usize; 3]| Self { pass, size, rows, columns, blocks, wgmma };
        let mut all = [first].into_iter().chain(smaller).map(tiling);
        all.find(|tiling| tiling.shared_bytes() <= card.shared_bytes).unwrap_or(tiling(smaller[2]))
    }

    /// The held tiles, and two stages of swept ones with their numbers.
    fn shared_bytes(&self) -> u32 {
        let held = if self.pass == Pass::Forward { 1 } else { 2 };
        ((held * self.rows + 4 * self.columns) * self.size * 2 + 4 * self.columns * 4) as u32
    }

    fn threads(&self) -> usize {
        2 * self.rows
    }

    fn kernel(&self, mask: Option<DType>, drops: bool) -> Written {
        let entry = if self.pass == Pass::Forward { "attend" } else { "attend_back" };
        let constants = [
            ("PASS", self.pass as usize),
            ("SIZE", self.size),
            ("ROWS", self.rows),
            ("COLUMNS", self.columns),
            ("THREADS", self.threads()),
            ("BLOCKS", self.blocks),
            ("WGMMA", self.wgmma.into()),
            ("MASKED", mask.is_some().into()),
            ("DROPS", drops.into()),
        ];
        let kernel = Written::new(gpu_kernels::ATTENTION, entry, mask.unwrap_or(DType::Bool));
        let kernel = constants
            .into_iter()
            .fold(kernel, |kernel, (name, value)| kernel.constant(name, value));
        kernel.shared_bytes(self.shared_bytes()).exclusive(self.wgmma)
    }
}

pub(super) fn run(cuda: &mut Cuda, job: &Job<'_>) -> Result<()> {
    let Job { query, key, value, spans, results, .. } = *job;
    let Some(back) = job.back else {
        let numbers = [results[1].address(), 0];
        return launch(
            cuda,
            job,
            Pass::Forward,
            [[query; 2], [key, value], [&results[0]; 2]],
            spans,
            numbers,
        );
    };
    let (of_queries, numbers) =
        ([query, back.gradient], [back.log_sums, back.dots].map(RawTensor::address));
    launch(
        cuda,
        job,
        Pass::ForQueries,
        [of_queries, [key, value], [&results[0]; 2]],
        spans,
        numbers,
    )?;
    launch(
        cuda,
        job,
        Pass::ForKeys,
        [[key, value], of_queries, [&results[1], &results[2]]],
        back.key_spans,
        numbers,
    )
}

fn launch(
    cuda: &mut Cuda,
    job: &Job<'_>,
    pass: Pass,
    operands: [[&RawTensor; 2]; 3],
    spans: &RawTensor,
    log_sums_dots: [u64; 2],
) -> Result<()> {
    let (query, key, dropout) = (job.query.shape(), job.key.shape(), job.attention.dropout);
    let (tiling, rows) = (Tiling::new(pass, query[3], cuda.architecture), operands[0][0].shape());
    let tiles = rows[2].div_ceil(tiling.rows);
    let heads = |all: &RawTensor| Heads {
        data: all.address(),
        steps: std::array::from_fn(|axis| all.layout.strides[axis]),
    };
    let [held, swept, results] = operands.map(|pair| pair.map(heads));
    let [seed, draw] =
        dropout.map_or([0; 2], |dropout| dropout.key.map(|word| word.to_bits(DType::I64)));
    let arguments = Arguments {
        held,
        swept,
        results,
        log_sums_dots,
        spans: spans.address(),
        spans_step: spans.layout.strides[0] / 2,
        mask: job.mask.map_or(0, RawTensor::address),
        mask_steps: std::array::from_fn(|axis| {
            job.mask.map_or(0, |mask| mask.layout.strides[axis])
        }),
        seed_draw_base: dropout
            .map_or([0; 3], |_| [seed, cuda.queue.relative_draw(draw), cuda.queue.draw_base()]),
        heads_group_queries_keys_size_tiles: [
            query[1],
            query[1] / key[1],
            query[2],
            key[2],
            query[3],
            tiles,
        ]
        .map(|count| count as u32),
        scale: job.attention.scale as f32,
        kept_scale: dropout.map_or(1.0, Dropout::kept_scale) as f32,
        threshold: dropout.map_or(0.0, Dropout::threshold) as u32,
        padding: 0,
    };
    let parts = if pass == Pass::ForKeys { tiling.size.div_ceil(128) } else { 1 };
    let grid = Grid {
        shared_bytes: tiling.shared_bytes(),
        ..Grid::new(rows[0] * rows[1] * tiles * parts, tiling.threads())
    };
    // SAFETY: these are the arguments of `attention.cu`. The op has aligned the rows, and kept every
    // span within the columns.
    unsafe {
        cuda.launch(
            tiling.kernel(job.mask.map(|mask| mask.dtype), dropout.is_some()),
            grid,
            &arguments,
        )
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_compiles_attention_and_it_fits_each_card() {
    let options =
        [(64, None, false), (128, Some(DType::Bool), true), (256, Some(DType::Bf16), false)];
    for (turn, arch) in cuda_sys::testing::architectures().into_iter().enumerate() {
        let card = Architecture::of(arch);
        let passes = [Pass::Forward, Pass::ForQueries, Pass::ForKeys]
            .into_iter()
            .filter(|_| card.has_bf16_and_tf32);
        for (number, pass) in passes.enumerate() {
            for (size, ..) in options {
                assert!(Tiling::new(pass, size, card).shared_bytes() <= card.shared_bytes);
            }
            let (size, mask, drops) = options[(turn + number) % 3];
            Tiling::new(pass, size, card)
                .kernel(mask, drops)
                .assert_compiles_for::<Arguments>(arch);
        }
    }
}
