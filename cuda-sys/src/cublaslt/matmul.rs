//! The description of a product, which serves as the key of a plan.

use crate::error::ensure;
use crate::{Element, Result};

/// `D = alpha op(A) op(B) + beta C + bias`, for each matrix of a batch. All are column-major.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Matmul {
    /// The rows of `op(A)`, C and D.
    pub m: usize,
    /// The columns of `op(B)`, C and D.
    pub n: usize,
    /// The columns of `op(A)` and the rows of `op(B)`.
    pub k: usize,
    /// The number of products.
    pub batch: usize,
    /// The left factor.
    pub a: Matrix,
    /// The right factor.
    pub b: Matrix,
    /// The addend, which cannot be transposed.
    pub c: Matrix,
    /// The result, which cannot be transposed.
    pub d: Matrix,
    /// The type of all four, and of the bias.
    pub element: Element,
    /// Whether C, D and the bias are `f32` instead. The factors cannot then be `f64`.
    pub f32_result: bool,
    /// Whether `f32` factors may be rounded to TF32. Other types ignore it.
    pub tf32: bool,
    /// Whether a vector of `m` elements is added to each column.
    pub bias: bool,
    /// The most scratch that a kernel may use.
    pub workspace_bytes: usize,
}

/// How a matrix lies in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Matrix {
    /// Whether `op` transposes what is stored.
    pub transposed: bool,
    /// Elements from one stored column to the next.
    pub leading: usize,
    /// Elements from one matrix of the batch to the next. With 0, a factor is shared by all.
    pub batch_stride: usize,
    /// A power of two, at most 256, that divides the address.
    pub alignment: u32,
}

/// A matrix with its dimensions before `op`.
pub(super) struct Stored {
    name: char,
    pub matrix: Matrix,
    pub element: Element,
    pub rows: usize,
    pub columns: usize,
}

impl Matmul {
    /// A, B, C and D.
    pub(super) fn stored(&self) -> [Stored; 4] {
        let &Self { m, n, k, a, b, c, d, element, .. } = self;
        let result = if self.f32_result { Element::F32 } else { element };
        let stored = |name, matrix: Matrix, element, rows, columns| {
            let (rows, columns) = if matrix.transposed { (columns, rows) } else { (rows, columns) };
            Stored { name, matrix, element, rows, columns }
        };
        [
            stored('A', a, element, m, k),
            stored('B', b, element, k, n),
            stored('C', c, result, m, n),
            stored('D', d, result, m, n),
        ]
    }

    pub(super) fn validate(&self) -> Result<()> {
        let &Self { m, n, k, batch, .. } = self;
        ensure!(
            [m, n, k, batch].iter().all(|size| (1..=i32::MAX as usize).contains(size)),
            "a product's sizes must be from 1 to 2^31 - 1: m {m}, n {n}, k {k}, batch {batch}"
        );
        ensure!(!self.c.transposed && !self.d.transposed, "C and D cannot be transposed");
        ensure!(batch == 1 || self.d.batch_stride > 0, "a batch cannot share one result");
        ensure!(!self.f32_result || self.element != Element::F64, "f64 factors have an f64 result");
        for Stored { name, matrix, element, rows, .. } in self.stored() {
            let Matrix { leading, batch_stride, alignment, .. } = matrix;
            ensure!(leading >= rows, "{name} has {rows} rows but a leading dimension of {leading}");
            ensure!(
                i64::try_from(leading.max(batch_stride)).is_ok(),
                "{name} has a stride beyond the address space"
            );
            ensure!(
                alignment.is_power_of_two()
                    && (element.bytes()..=256).contains(&(alignment as usize)),
                "{name}'s alignment of {alignment} is not a power of two from its element size to 256"
            );
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn inconsistent_products_are_refused() {
        let matrix =
            |leading| Matrix { transposed: false, leading, batch_stride: 64, alignment: 16 };
        let valid = Matmul {
            m: 2,
            n: 3,
            k: 4,
            batch: 5,
            a: matrix(2),
            b: matrix(4),
            c: matrix(2),
            d: matrix(2),
            element: Element::F32,
            f32_result: false,
            tf32: false,
            bias: false,
            workspace_bytes: 0,
        };
        assert_eq!(valid.validate(), Ok(()));

        let faults: [fn(&mut Matmul); 10] = [
            |p| (p.element, p.f32_result) = (Element::F64, true),
            |p| p.k = 0,
            |p| p.batch = 1 << 31,
            |p| p.a.transposed = true,
            |p| p.d.transposed = true,
            |p| p.b.leading = 3,
            |p| p.b.batch_stride = usize::MAX,
            |p| p.d.batch_stride = 0,
            |p| p.a.alignment = 2,
            |p| p.c.alignment = 24,
        ];
        for fault in faults {
            let mut matmul = valid.clone();
            fault(&mut matmul);
            assert!(matmul.validate().is_err(), "{matmul:?}");
        }
    }
}
