use super::{earlier, run_length};
use crate::backend::cpu::fold::{Combine, Sum};
use crate::backend::cpu::{Cpu, Staged, elements, elements_mut, pieces, vectorised};
use crate::backend::{Backend, RawTensor};
use crate::base::Result;
use crate::primitives::Launch;

/// The cost of an element, as the workers count it.
const COST: usize = 4;

pub(super) fn run(cpu: &mut Cpu, is_centred: bool, launch: &Launch<'_>) -> Result<()> {
    let [input, gradient, weight, scales, means] = launch.inputs();
    let ([rows, columns], [weight, scales, means]) =
        ([0, 1].map(|axis| input.shape()[axis]), [weight, scales, means].map(elements::<f32>));
    // SAFETY: outputs overlap nothing.
    let mut sums =
        Vec::from_iter(launch.outputs[1..].iter().map(|sums| unsafe { elements_mut::<f32>(sums) }));
    sums.iter_mut().for_each(|sums| sums.fill(0.0));
    pieces(input).try_for_each(|piece| {
        let mut staged = |whole: &RawTensor| Staged::input(cpu, whole, &piece);
        let (input, gradient, earlier) =
            (staged(input)?, staged(gradient)?, earlier(launch).map(staged).transpose()?);
        let output = Staged::output(&launch.outputs[0], &piece);
        let units = |row: usize| {
            let (mean, scale) = (
                if is_centred { means[piece.start + row] } else { 0.0 },
                scales[piece.start + row],
            );
            row_of(&input, row).iter().map(move |x| (x - mean) * scale)
        };
        // SAFETY: as above.
        cpu.workers.rows(
            unsafe { elements_mut::<f32>(&output.wide) },
            columns,
            columns * COST,
            |row, result| {
                vectorised(
                    #[inline(always)]
                    || {
                        let slopes =
                            || row_of(&gradient, row).iter().zip(weight).map(|(g, w)| g * w);
                        result.iter_mut().zip(slopes()).for_each(|(term, slope)| *term = slope);
                        let mean =
                            if is_centred { Sum::fold(result) / columns as f32 } else { 0.0 };
                        result.iter_mut().zip(units(row)).for_each(|(term, unit)| *term *= unit);
                        let (along, scale) =
                            (Sum::fold(result) / columns as f32, scales[piece.start + row]);
                        for ((result, slope), unit) in
                            result.iter_mut().zip(slopes()).zip(units(row))
                        {
                            *result = (slope - mean - unit * along) * scale;
                        }
                        if let Some(earlier) = &earlier {
                            result
                                .iter_mut()
                                .zip(row_of(earlier, row))
                                .for_each(|(result, earlier)| *result += earlier);
                        }
                    },
                );
            },
        );
        for row in 0..piece.len() {
            for (index, sums) in sums.iter_mut().enumerate() {
                let sums = &mut sums[(piece.start + row) / run_length(rows) * columns..][..columns];
                for ((sum, g), unit) in sums.iter_mut().zip(row_of(&gradient, row)).zip(units(row))
                {
                    *sum += if index == 0 { g * unit } else { *g };
                }
            }
        }
        cpu.copy(&output.wide, &output.piece)
    })
}

fn row_of(rows: &Staged, row: usize) -> &[f32] {
    let columns = rows.wide.shape()[1];
    &elements(&rows.wide)[row * columns..][..columns]
}
