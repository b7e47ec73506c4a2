//! Tensors whose elements cannot be counted in 32 bits.
//!
//! Each op here works row by row, on random numbers that depend only on their position. So the CPU
//! can compute any few rows of the answer without ever holding the rest.

use gpu_tensor::fused::cross_entropy;
use gpu_tensor::{Backward, ByteSize, DType, Device, Generator, Result, Tensor};

use crate::array::{Array, Tolerance, differences};
use crate::runner::cpu;

const COLUMNS: usize = 1001;
/// How many rows are compared at each place, and how many lie past the boundary.
const WINDOW: usize = 4;
const BUDGET: ByteSize = ByteSize(68 << 30);

type RowByRow = fn(&Tensor, &Tensor) -> Result<Tensor>;

const OPS: [(&str, RowByRow); 6] = [
    ("softmax", |x, _| x.softmax(1)),
    ("log_softmax", |x, _| x.log_softmax(1)),
    ("cross_entropy", |x, classes| cross_entropy(x, classes, None)),
    ("map", |x, classes| x.tanh()? * classes.unsqueeze(1)),
    ("sum", |x, _| x.square()?.sum(1)),
    ("gather", |x, _| {
        x.index_select(1, &(Tensor::arange(COLUMNS, x.device())? * 2)?.remainder(999)?)
    }),
];

#[test]
#[ignore = "needs a GPU with 70 GiB free"]
fn huge_gpu_tensors_are_right_past_32_bits() -> Result<()> {
    let device = Device::cuda(0).budget(BUDGET).open()?;
    let failures = [failures(1 << 31, &device)?, failures(1 << 32, &device)?].concat();
    assert!(failures.is_empty(), "{failures:#?}");
    Ok(())
}

#[test]
fn rows_computed_apart_match_those_of_the_whole() -> Result<()> {
    assert_eq!(failures(1 << 15, &cpu().open()?)?, [""; 0]);
    Ok(())
}

#[test]
fn ops_past_32_bits_fit_their_budget_on_a_dry_run() -> Result<()> {
    let device = Device::dry_run().budget(BUDGET).recompute(false).open()?;
    failures(1 << 32, &device)?;
    assert!(device.memory().peak_live > 3 * (4 << 32));
    Ok(())
}

fn failures(boundary: usize, device: &Device) -> Result<Vec<String>> {
    let (rows, reference) = (boundary / COLUMNS + WINDOW, cpu().open()?);
    // The first rows, those around half the boundary, and the last, which start on the boundary.
    let starts = [0, boundary / 2 / COLUMNS - 1, rows - WINDOW];
    let inputs = |start: usize, len: usize, device: &Device| -> Result<[Tensor; 2]> {
        let generator = Generator::new(1);
        let x = generator.rand(&[rows, COLUMNS], DType::F32, device)?;
        let classes = generator.randint(0..COLUMNS as i64, &[rows], device)?;
        let part = |whole: Tensor| whole.narrow(0, start, len)?.copy()?.detach();
        Ok([part(x)?, part(classes)?])
    };

    let (whole, mut failures) = (inputs(0, rows, device)?, Vec::new());
    let mut compare =
        |name: &str, start: usize, got: &[Tensor], expected: &[Tensor]| -> Result<()> {
            let read =
                |tensors: &[Tensor]| tensors.iter().map(Array::read).collect::<Result<Vec<_>>>();
            let wrong = differences(&read(got)?, &read(expected)?, Tolerance::Scaled(2e-5));
            failures.extend(wrong.map(|wrong| format!("{name}, row {start} of {rows}: {wrong}")));
            Ok(())
        };
    for (name, op) in OPS {
        let results = both_directions(op, &whole)?;
        for start in starts {
            let got = [results[0].narrow(0, start, WINDOW)?, results[1].narrow(0, start, WINDOW)?];
            compare(name, start, &got, &both_directions(op, &inputs(start, WINDOW, &reference)?)?)?;
        }
    }

    // Ops on the whole as one axis: an index past the boundary, and a total of that many terms.
    let (flat, start) = (whole[0].flatten(0, 1)?, rows - WINDOW);
    let places = (Tensor::arange(WINDOW * COLUMNS, device)? + (start * COLUMNS) as i64)?;
    let [last, _] = inputs(start, WINDOW, &reference)?;
    compare("index_select", start, &[flat.index_select(0, &places)?], &[last.flatten(0, 1)?])?;
    let high = || whole[0].gt(0.5);
    let totals = [flat.gt(0.5)?.sum(..)?, high()?.sum(0)?.sum(..)?, flat.ge(0)?.sum(..)?];
    let by_rows = high()?.sum(1)?.sum(..)?;
    let count = Tensor::full(&[], flat.len() as i64, DType::I64, &reference)?;
    compare("totals", 0, &totals, &[by_rows.clone(), by_rows, count])?;
    Ok(failures)
}

/// The result, and the gradient of `x` for a seed that differs from row to row.
fn both_directions(op: RowByRow, [x, classes]: &[Tensor; 2]) -> Result<[Tensor; 2]> {
    let variable = x.with_grad()?;
    let y = op(&variable, classes)?;
    let result = y.detach()?;
    let seed = if y.rank() == 2 { x.clone() } else { x.select(1, 0)? };
    let gradients = Backward::seeded(&y, seed).run()?;
    Ok([result, gradients.get(&variable).unwrap().detach()?])
}
