//! cuBLASLt against a naive product.

use cuda_sys::cublaslt::{Element, Handle, Matmul, Matrix, Operands};
use cuda_sys::{DeviceBuffer, Error, Stream};

use crate::array::{Array, PRECISIONS, eighths};
use crate::{Failure, check_all, stream};

/// A plain `f32` product whose columns are followed by `gap` unused elements.
fn product(
    [m, n, k, batch]: [usize; 4],
    transposed: [bool; 2],
    gap: usize,
    alignment: u32,
) -> Matmul {
    let matrix = |rows: usize, columns: usize, transposed| {
        let (rows, columns) = if transposed { (columns, rows) } else { (rows, columns) };
        Matrix { transposed, leading: rows + gap, batch_stride: (rows + gap) * columns, alignment }
    };
    let (a, b, d) = (matrix(m, k, transposed[0]), matrix(k, n, transposed[1]), matrix(m, n, false));
    let (element, workspace_bytes) = (Element::F32, 4 << 20);
    Matmul {
        m,
        n,
        k,
        batch,
        a,
        b,
        c: d,
        d,
        element,
        f32_result: false,
        tf32: false,
        bias: false,
        workspace_bytes,
    }
}

fn index(matrix: Matrix, item: usize, row: usize, column: usize) -> usize {
    let (row, column) = if matrix.transposed { (column, row) } else { (row, column) };
    item * matrix.batch_stride + column * matrix.leading + row
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Addend {
    None,
    Apart,
    InPlace,
}

fn check(handle: &Handle, stream: &Stream, p: &Matmul, addend: Addend) -> Result<(), Failure> {
    let count =
        |matrix, rows: usize, columns: usize| index(matrix, p.batch - 1, rows - 1, columns - 1) + 1;
    let (a, b) = (eighths(count(p.a, p.m, p.k), 1), eighths(count(p.b, p.k, p.n), 2));
    let (c, bias) = (eighths(count(p.c, p.m, p.n), 3), eighths(p.m, 4));
    let d = if addend == Addend::InPlace { c.clone() } else { eighths(c.len(), 5) };
    let (alpha, beta) = (0.5, if addend == Addend::None { 0.0 } else { -2.0 });

    // The gaps of D must keep their values.
    let mut expected = d.clone();
    for (item, row, column) in
        (0..p.batch * p.m * p.n).map(|i| (i / p.m / p.n, i % p.m, i / p.m % p.n))
    {
        let term = |i| a[index(p.a, item, row, i)] * b[index(p.b, item, i, column)];
        expected[index(p.d, item, row, column)] = alpha * (0..p.k).map(term).sum::<f64>()
            + beta * c[index(p.c, item, row, column)]
            + if p.bias { bias[row] } else { 0.0 };
    }

    let factor = |alignment, values: &[f64]| Array::new(stream, p.element, alignment, values);
    let (a, b) = (factor(p.a.alignment, &a)?, factor(p.b.alignment, &b)?);
    let result = if p.f32_result { Element::F32 } else { p.element };
    let upload = |alignment, values: &[f64]| Array::new(stream, result, alignment, values);
    let (c, d) = (upload(p.c.alignment, &c)?, upload(p.d.alignment, &d)?);
    let bias = upload(16, &bias)?;
    let plan = handle.plan(p)?;
    let workspace = DeviceBuffer::new(stream.context(), plan.workspace_bytes())?;
    let operands = Operands {
        a: a.address(),
        b: b.address(),
        c: match addend {
            Addend::None => 0,
            Addend::Apart => c.address(),
            Addend::InPlace => d.address(),
        },
        d: d.address(),
        bias: if p.bias { bias.address() } else { 0 },
        workspace: workspace.address(),
        alpha,
        beta,
    };
    // SAFETY: each array covers its matrix, and outlives the download.
    unsafe { handle.run(&plan, stream, operands) }?;
    d.expect(&expected)
}

/// Checks each product in every precision and with every kind of addend.
fn check_products(products: impl Fn(Element) -> Vec<Matmul>) {
    let stream = stream();
    let handle = Handle::new(stream.context()).unwrap();
    let mut cases = Vec::new();
    for (element, tf32) in PRECISIONS {
        for product in products(element) {
            let product = Matmul { element, tf32, ..product };
            cases.extend(
                [Addend::None, Addend::Apart, Addend::InPlace].map(|a| (product.clone(), a)),
            );
        }
    }
    check_all(cases, |(product, addend)| check(&handle, &stream, product, *addend));
}

const TRANSPOSES: [[bool; 2]; 4] = [[false, false], [false, true], [true, false], [true, true]];

#[test]
#[ignore = "needs a GPU"]
fn gpu_aligned_products_match() {
    check_products(|_| TRANSPOSES.map(|t| product([64, 40, 48, 1], t, 0, 256)).into());
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_bf16_products_with_f32_results_match() {
    let stream = stream();
    let handle = Handle::new(stream.context()).unwrap();
    let mut cases = Vec::new();
    for (sizes, alignment) in [([64, 32, 2048, 1], 256), ([10, 64, 200, 1], 4), ([7, 5, 13, 3], 2)]
    {
        for transposed in TRANSPOSES {
            let plain = product(sizes, transposed, 0, alignment);
            let d = Matrix { alignment: alignment.max(4), ..plain.d };
            let mixed = Matmul { element: Element::Bf16, f32_result: true, c: d, d, ..plain };
            cases.extend([Addend::None, Addend::InPlace].map(|addend| (mixed.clone(), addend)));
        }
    }
    check_all(cases, |(product, addend)| check(&handle, &stream, product, *addend));
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_odd_batched_and_unaligned_products_match() {
    check_products(|element| {
        let least = element.bytes() as u32;
        let mut products = Vec::from(TRANSPOSES.map(|t| product([7, 5, 13, 3], t, 2, least)));
        let mut shared = product([16, 8, 24, 4], [false; 2], 0, 256);
        shared.a.batch_stride = 0;
        products.extend([shared, product([1; 4], [false; 2], 0, least)]);
        products
    });
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_long_sums_match_with_and_without_workspace() {
    let long = product([16, 8, 8192, 1], [true, false], 0, 256);
    check_products(|_| vec![long.clone(), Matmul { workspace_bytes: 0, ..long.clone() }]);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_products_with_a_bias_match() {
    let with_bias = |sizes| Matmul { bias: true, ..product(sizes, [true, false], 0, 256) };
    check_products(|_| [[64, 40, 48, 1], [10, 7, 13, 1]].map(with_bias).into());
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_f32_products_keep_every_bit_and_refuse_misaligned_operands() {
    const SIDE: usize = 256;
    let stream = stream();
    let handle = Handle::new(stream.context()).unwrap();
    let plan = handle.plan(&product([SIDE, SIDE, SIDE, 1], [false; 2], 0, 256)).unwrap();
    // TF32 would round this to 1.
    let fine = 1.0 + 2f64.powi(-13);
    let [a, b, d] = [fine, 1.0, 0.0]
        .map(|value| Array::new(&stream, Element::F32, 256, &vec![value; SIDE * SIDE]).unwrap());
    let workspace = DeviceBuffer::new(stream.context(), plan.workspace_bytes()).unwrap();
    let operands = Operands {
        a: a.address(),
        b: b.address(),
        c: 0,
        d: d.address(),
        bias: 0,
        workspace: workspace.address(),
        alpha: 1.0,
        beta: 0.0,
    };
    // SAFETY: each array covers its matrix, and the misaligned one is never read.
    unsafe {
        let misaligned = handle.run(&plan, &stream, Operands { a: a.address() - 4, ..operands });
        assert!(matches!(misaligned, Err(Error::Invalid(_))));
        handle.run(&plan, &stream, operands).unwrap();
    }
    assert!(d.values().unwrap().iter().all(|&sum| sum == fine * SIDE as f64));
}
