//! Attention from the back end's own products and maps, on a block of the scores at a time. It serves
//! the CPU, older cards, and all types but `bf16`.
//!
//! A block has some heads, some of their queries, and all their keys. Its operands are copied to the
//! scratch, where the heads that share a key make one matrix.

use std::ops::Range;
use std::sync::LazyLock;

use super::{Attention, Back, Dropout, Job};
use crate::backend::program::{Operation, Program};
use crate::backend::{Backend, Fold, Matmul, RawTensor, Reduce};
use crate::base::{DType, Layout, Result, Scalar, dims};
use crate::formula::{Formula, formula};

/// About the most scores in a block. More would take fewer launches, and more scratch.
const MAX_SCORES: usize = 1 << 22;
/// Causal blocks of fewer queries skip more of the scores that do not count, in smaller products.
const MAX_CAUSAL_ROWS: usize = 128;

/// The most that a block has along each axis.
#[derive(Clone, Copy)]
pub(super) struct Blocks {
    batches: usize,
    key_heads: usize,
    group: usize,
    rows: usize,
    keys: usize,
    size: usize,
    dtype: DType,
    backward: bool,
}

/// What the scratch holds. The forward pass has no use for the second of a pair, but for `Numbers`.
#[derive(Clone, Copy)]
enum Room {
    Keys,
    Values,
    Rows,
    Results,
    Scores,
    Numbers,
}

impl Blocks {
    pub fn new(attention: &Attention, [query, key, value]: [&[usize]; 3], dtype: DType) -> Self {
        let (group, keys, size) = (query[1] / key[1], key[2], query[3].max(value[3]));
        let most = if attention.causal { query[2].min(MAX_CAUSAL_ROWS) } else { query[2] };
        let rows = (MAX_SCORES / (group * keys.max(size))).clamp(1, most);
        let heads = (MAX_SCORES / (group * rows * (keys + size) + keys * size)).max(1);
        let (batches, key_heads) = ((heads / key[1]).clamp(1, query[0]), heads.min(key[1]));
        Self {
            batches,
            key_heads,
            group,
            rows,
            keys,
            size,
            dtype: dtype.widened(),
            backward: attention.backward,
        }
    }

    /// The elements of one of each room, and how many of it there are.
    fn rooms(&self) -> [(usize, usize); 6] {
        let (rows, pairs) = (self.group * self.rows, 1 + usize::from(self.backward));
        let (of_keys, of_rows) = (self.keys * self.size, rows * self.size);
        [
            (of_keys, pairs),
            (of_keys, pairs),
            (of_rows, pairs),
            (of_rows, 1),
            (rows * self.keys, pairs),
            (rows, 2),
        ]
        .map(|(len, count)| ((self.batches * self.key_heads * len).next_multiple_of(64), count))
    }

    pub fn scratch_bytes(&self) -> usize {
        self.rooms().iter().map(|(len, count)| len * count).sum::<usize>() * self.dtype.size()
    }

    pub fn run(&self, backend: &mut dyn Backend, job: &Job<'_>, scratch: &RawTensor) -> Result<()> {
        let cut = |len: usize, step: usize| {
            (0..len).step_by(step).map(move |start| start..len.min(start + step))
        };
        for batches in cut(job.key.shape()[0], self.batches) {
            for heads in cut(job.key.shape()[1], self.key_heads) {
                let (batches, rows) = (batches.clone(), 0..0);
                let mut block = Block {
                    backend,
                    job,
                    blocks: self,
                    scratch: scratch.base,
                    batches,
                    heads,
                    rows,
                };
                block.run(cut(job.query.shape()[2], self.rows))?;
            }
        }
        Ok(())
    }
}

/// Its tensors are `[batches, key heads, group, rows, columns]`.
struct Block<'a> {
    backend: &'a mut dyn Backend,
    job: &'a Job<'a>,
    blocks: &'a Blocks,
    scratch: u64,
    batches: Range<usize>,
    heads: Range<usize>,
    rows: Range<usize>,
}

static DROP: LazyLock<Formula> = LazyLock::new(|| {
    Formula::new(|f| {
        let ([draw, _], [x], [threshold, scale]) = (f.uniforms(), f.inputs(), f.scalars());
        vec![draw.ge(threshold).if_else(x * scale, 0.0)]
    })
});

impl Block<'_> {
    fn run(&mut self, all_rows: impl Iterator<Item = Range<usize>>) -> Result<()> {
        let Job { query, key, value, back, results, attention, .. } = *self.job;
        let (queries, keys) = (query.shape()[2], self.blocks.keys);
        let given = [key, value].map(|all| self.part(all, 1, 0..keys));
        let in_scratch = |second| {
            [0, 1].map(|at| self.room([Room::Keys, Room::Values][at], second, given[at].shape()))
        };
        let (copies, gradients) = (in_scratch(false), in_scratch(true));
        for at in 0..2 {
            self.backend.copy(&given[at], &copies[at])?;
            if back.is_some() {
                self.backend.fill(0.into(), &gradients[at])?;
            }
        }
        for rows in all_rows {
            let seen = if attention.causal {
                (rows.end + keys).saturating_sub(queries).max(1)
            } else {
                keys
            };
            let visible = |pair: &[RawTensor; 2]| {
                pair.each_ref().map(|all| all.view(|all| all.narrow(3, 0, seen)))
            };
            self.rows = rows;
            match back {
                None => self.forward(&visible(&copies))?,
                Some(back) => self.backward(back, &visible(&copies), &visible(&gradients))?,
            }
        }
        let written = if back.is_some() { &results[1..] } else { &[] };
        gradients
            .iter()
            .zip(written)
            .try_for_each(|(from, to)| self.backend.copy(from, &self.part(to, 1, 0..keys)))
    }

    fn forward(&mut self, [keys, values]: &[RawTensor; 2]) -> Result<()> {
        let (_, scores) = &self.scores(keys)?;
        let [output, log_sums] = &[0, 1].map(|result| self.own(&self.job.results[result]));
        let [largest, totals] =
            &[false, true].map(|second| self.room(Room::Numbers, second, log_sums.shape()));
        self.fold(Fold::Max, scores, largest)?;
        let power = formula!(|score, largest| (score
            - largest.ne(f64::NEG_INFINITY).if_else(largest, 0.0))
        .exp());
        self.map(power, &[scores, largest], &[], &[scores])?;
        self.fold(Fold::Sum, scores, totals)?;
        self.drop_out(scores)?;
        let sums = &self.room(Room::Results, false, output.shape());
        self.multiply([matrices(scores), matrices(values), matrices(sums)], false)?;
        self.map(
            formula!(|sum, total| total.if_else(sum / total, 0.0)),
            &[sums, totals],
            &[],
            &[output],
        )?;
        let log_sum =
            formula!(|largest, total| total.if_else(largest + total.log(), f64::INFINITY));
        self.map(log_sum, &[largest, totals], &[], &[log_sums])
    }

    fn backward(
        &mut self,
        back: Back<'_>,
        [keys, values]: &[RawTensor; 2],
        [for_keys, for_values]: &[RawTensor; 2],
    ) -> Result<()> {
        let (queries, shares) = &self.scores(keys)?;
        let [given, log_sums, dots] =
            &[back.gradient, back.log_sums, back.dots].map(|all| self.own(all));
        let (gradient, slopes) = (
            &self.room(Room::Rows, true, given.shape()),
            &self.room(Room::Scores, true, shares.shape()),
        );
        self.backend.copy(given, gradient)?;
        self.multiply([matrices(gradient), transposed(values), matrices(slopes)], false)?;
        self.drop_out(slopes)?;
        let both = formula!(|score, slope, log_sum, dot; scale| [
            (score - log_sum).exp(),
            (score - log_sum).exp() * (slope - dot) * scale,
        ]);
        self.map(
            both,
            &[shares, slopes, log_sums, dots],
            &[self.job.attention.scale.into()],
            &[shares, slopes],
        )?;
        self.drop_out(shares)?;
        self.multiply([transposed(shares), matrices(gradient), matrices(for_values)], true)?;
        self.multiply([transposed(slopes), matrices(queries), matrices(for_keys)], true)?;
        let for_queries = &self.room(Room::Results, false, queries.shape());
        self.multiply([matrices(slopes), matrices(keys), matrices(for_queries)], false)?;
        self.backend.copy(for_queries, &self.own(&self.job.results[0]))
    }

    /// The copy of the queries, and their scores: -infinity where they do not count.
    fn scores(&mut self, keys: &RawTensor) -> Result<(RawTensor, RawTensor)> {
        let (given, seen) = (self.own(self.job.query), keys.shape()[3]);
        let queries = self.room(Room::Rows, false, given.shape());
        let scores = self.room(Room::Scores, false, &[&given.shape()[..4], &[seen]].concat());
        self.backend.copy(&given, &queries)?;
        self.multiply([matrices(&queries), transposed(keys), matrices(&scores)], false)?;

        let [first, end] =
            &[0, 1].map(|side| self.own(self.job.spans).view(|both| both.narrow(4, side, 1)));
        let within = formula!(|score, key, first, end; scale| (key.ge(first) * key.lt(end)).if_else(score * scale, f64::NEG_INFINITY));
        let places = &RawTensor::positions(Layout::line(seen));
        if let Some(mask) =
            self.job.mask.map(|mask| self.own(mask).view(|all| all.narrow(4, 0, seen)))
        {
            let masked = match mask.dtype {
                DType::Bool => {
                    formula!(|score, allows; _scale| allows.if_else(score, f64::NEG_INFINITY))
                }
                _ => formula!(|score, bias; scale| score + bias / scale),
            };
            self.map(masked, &[&scores, &mask], &[self.job.attention.scale.into()], &[&scores])?;
        }
        self.map(
            within,
            &[&scores, places, first, end],
            &[self.job.attention.scale.into()],
            &[&scores],
        )?;
        Ok((queries, scores))
    }

    fn drop_out(&mut self, scores: &RawTensor) -> Result<()> {
        let Some(dropout @ Dropout { key: [seed, draw], .. }) = self.job.attention.dropout else {
            return Ok(());
        };
        let all = Layout::contiguous(&[&self.job.query.shape()[..3], &[self.blocks.keys]].concat());
        let places =
            self.own(&RawTensor::positions(all)).view(|all| all.narrow(4, 0, scores.shape()[4]));
        let scalars = [
            seed,
            draw,
            (dropout.threshold() / Dropout::LEVELS).into(),
            dropout.kept_scale().into(),
        ];
        self.map(&DROP, &[&places, scores], &scalars, &[scores])
    }

    /// The block's part of a tensor that has a row for each query.
    fn own(&self, all: &RawTensor) -> RawTensor {
        self.part(all, self.blocks.group, self.rows.clone())
    }

    fn part(&self, all: &RawTensor, group: usize, rows: Range<usize>) -> RawTensor {
        all.view(|all| {
            let mut part = all.narrow(0, self.batches.start, self.batches.len()).narrow(
                2,
                rows.start,
                rows.len(),
            );
            part = part.narrow(1, self.heads.start * group, self.heads.len() * group).unsqueeze(1);
            part.shape[1..3].copy_from_slice(&[self.heads.len(), group]);
            part.strides[1] = part.strides[2] * group;
            part
        })
    }

    fn room(&self, room: Room, second: bool, shape: &[usize]) -> RawTensor {
        let rooms = self.blocks.rooms();
        let before: usize = rooms[..room as usize].iter().map(|(len, count)| len * count).sum();
        let offset = before + usize::from(second) * rooms[room as usize].0;
        RawTensor {
            base: self.scratch,
            dtype: self.blocks.dtype,
            layout: Layout { offset, ..Layout::contiguous(shape) },
        }
    }

    fn multiply(&mut self, [a, b, output]: [RawTensor; 3], accumulate: bool) -> Result<()> {
        let tf32 = self.job.attention.tf32;
        self.backend.matmul(&Matmul { a: &a, b: &b, bias: None, output: &output, accumulate, tf32 })
    }

    /// `inputs` are broadcast.
    fn map(
        &mut self,
        formula: &Formula,
        inputs: &[&RawTensor],
        scalars: &[Scalar],
        outputs: &[&RawTensor],
    ) -> Result<()> {
        let mut program = Program::default();
        let read = |(at, input): (u16, &&RawTensor)| {
            program.push(
                if input.base == 0 { Operation::Position(at) } else { Operation::Load(at) },
                input.dtype,
            )
        };
        let loaded = Vec::from_iter((0..).zip(inputs).map(read));
        let results = formula.lower(&mut program, self.blocks.dtype, &loaded, scalars);
        results
            .into_iter()
            .zip(outputs)
            .for_each(|(result, output)| program.output(result, output.dtype));
        let inputs = Vec::from_iter(
            inputs.iter().map(|input| input.view(|it| it.broadcast(outputs[0].shape()))),
        );
        self.backend.evaluate(&program, &inputs, &Vec::from_iter(outputs.iter().copied().cloned()))
    }

    fn fold(&mut self, fold: Fold, scores: &RawTensor, results: &RawTensor) -> Result<()> {
        self.backend.reduce(&Reduce {
            program: &Program::identity([scores.dtype]),
            fold,
            shape: scores.shape(),
            kept: 4,
            along_memory: true,
            in_eights: false,
            inputs: std::slice::from_ref(scores),
            outputs: &[results.view(|all| Layout { offset: all.offset, ..Layout::line(all.len()) })],
        })
    }
}

/// A tensor in the scratch as a matrix for each key head.
fn matrices(block: &RawTensor) -> RawTensor {
    block.view(|Layout { shape, strides, offset }| Layout {
        shape: dims(&[shape[0] * shape[1], shape[2] * shape[3], shape[4]]),
        strides: dims(&[strides[1], strides[3], 1]),
        offset: *offset,
    })
}

fn transposed(block: &RawTensor) -> RawTensor {
    matrices(block).view(|all| all.transpose(1, 2))
}
