//! The gates of an LSTM and of a GRU, as formulas.
//!
//! Both carry `h`, which the next product reads, and `c`, a running sum that is never rounded. In a
//! GRU they are the same number.

use std::sync::LazyLock;

use crate::formula::{Expr, Formula, FormulaBuilder};

/// The numbers that the forward pass keeps for each unit: the activated gates and, in a GRU, what the
/// reset gate multiplied.
pub(crate) const KEPT: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Cell {
    Lstm,
    Gru,
}

/// Something for each cell, without a mask and with one.
pub(super) struct Variants<T>([[T; 2]; 2]);

impl<T> Variants<T> {
    pub fn new(make: impl Fn(Cell, bool) -> T) -> Self {
        Self([Cell::Lstm, Cell::Gru].map(|cell| [false, true].map(|masked| make(cell, masked))))
    }

    pub fn get(&self, cell: Cell, masked: bool) -> &T {
        &self.0[cell as usize][usize::from(masked)]
    }
}

/// From the [products](Cell::products), `bias_ih`, `bias_hh`, `c` and, if masked, `active` and `h`, to
/// `h`, `c` and what is [`KEPT`].
pub(super) static FORWARD: LazyLock<Variants<Formula>> = LazyLock::new(|| Variants::new(forward));
/// From what was kept, `c`, the `c` before, the gradients of the output, of the carried `h` and of `c`
/// and, if masked, `active`. To the gradients of the products, of the `c` before and, if masked, of the
/// `h` that passed through. Its scalar says whether an `h` is carried.
pub(super) static BACKWARD: LazyLock<Variants<Formula>> = LazyLock::new(|| Variants::new(backward));

impl Cell {
    pub fn gates(self) -> usize {
        match self {
            Self::Lstm => 4,
            Self::Gru => 3,
        }
    }

    /// Whether its gates read only the sum of the input's product and the state's.
    pub fn merges(self) -> bool {
        self == Self::Lstm
    }

    /// How many numbers they read for each unit: that sum, or else the one and then the other.
    pub fn products(self) -> usize {
        if self.merges() { self.gates() } else { 2 * self.gates() }
    }

    /// From both products with their biases, and `c`, to `h` and `c`.
    pub fn plain_step(self) -> &'static Formula {
        static STEPS: LazyLock<[Formula; 2]> = LazyLock::new(|| {
            [Cell::Lstm, Cell::Gru].map(|cell| {
                Formula::new(|f| {
                    let ([of_x, of_h], [c]) = ([(); 2].map(|()| cell.by_gate(f)), f.inputs());
                    cell.step(&of_x, &of_h, c)[..2].into()
                })
            })
        });
        &STEPS[self as usize]
    }

    fn by_gate(self, f: &FormulaBuilder) -> Vec<Expr<'_>> {
        (0..self.gates()).flat_map(|_| f.inputs::<1>()).collect()
    }

    fn step<'a>(self, of_x: &[Expr<'a>], of_h: &[Expr<'a>], c: Expr<'a>) -> [Expr<'a>; 2 + KEPT] {
        let sum = |gate: usize| of_x[gate] + of_h[gate];
        match self {
            Self::Lstm => {
                let ([input, forget, output], cell) =
                    ([0, 1, 3].map(|gate| sum(gate).sigmoid()), sum(2).tanh());
                let c = forget * c + input * cell;
                [output * c.tanh(), c, input, forget, cell, output]
            }
            Self::Gru => {
                let [reset, update] = [0, 1].map(|gate| sum(gate).sigmoid());
                let new = (of_x[2] + reset * of_h[2]).tanh();
                let h = new + update * (c - new);
                [h, h, reset, update, new, of_h[2]]
            }
        }
    }
}

fn forward(cell: Cell, masked: bool) -> Formula {
    fn add<'a>(a: Vec<Expr<'a>>, b: Vec<Expr<'a>>) -> Vec<Expr<'a>> {
        a.into_iter().zip(b).map(|(a, b)| a + b).collect()
    }
    Formula::new(|f| {
        let (first, second) = (cell.by_gate(f), (!cell.merges()).then(|| cell.by_gate(f)));
        let (bias_ih, bias_hh, [c]) = (cell.by_gate(f), cell.by_gate(f), f.inputs());
        let mut results = match second {
            None => cell.step(&first, &add(bias_ih, bias_hh), c),
            Some(second) => cell.step(&add(first, bias_ih), &add(second, bias_hh), c),
        };
        if masked {
            let [active, h] = f.inputs();
            (results[0], results[1]) =
                (active.if_else(results[0], h), active.if_else(results[1], c));
        }
        results.into()
    })
}

fn backward(cell: Cell, masked: bool) -> Formula {
    Formula::new(|f| {
        let (kept, [c, c_before]) = (f.inputs::<KEPT>(), f.inputs());
        let ([d_output, d_carried, d_c], [carries]) = (f.inputs(), f.scalars());
        let d_h = d_output + carries.if_else(d_carried, 0.0);
        let (mut results, d_c_before) = match cell {
            Cell::Lstm => {
                let ([input, forget, cell, output], squashed) = (kept, c.tanh());
                let d_inner = d_c + d_h * output * (1.0 - squashed * squashed);
                let d_sums = vec![
                    d_inner * cell * (input * (1.0 - input)),
                    d_inner * c_before * (forget * (1.0 - forget)),
                    d_inner * input * (1.0 - cell * cell),
                    d_h * squashed * (output * (1.0 - output)),
                ];
                (d_sums, d_inner * forget)
            }
            Cell::Gru => {
                let ([reset, update, new, of_h], d_both) = (kept, d_h + d_c);
                let d_new = d_both * (1.0 - update) * (1.0 - new * new);
                let d_reset = d_new * of_h * (reset * (1.0 - reset));
                let d_update = d_both * (c_before - new) * (update * (1.0 - update));
                (vec![d_reset, d_update, d_new, d_reset, d_update, d_new * reset], d_both * update)
            }
        };
        if masked {
            let [active] = f.inputs();
            results.iter_mut().for_each(|d_product| *d_product = active.if_else(*d_product, 0.0));
            results.extend([active.if_else(d_c_before, d_c), active.if_else(0.0, d_h)]);
        } else {
            results.push(d_c_before);
        }
        results
    })
}
