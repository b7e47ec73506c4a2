//! The cases of the table: reading them from the fixture, and evaluating them.

use std::sync::LazyLock;

use gpu_tensor::{Backward, DType, Device, Result, Tensor};

use crate::array::{Array, Tolerance, View};
use crate::table::{Function, TABLE};

#[derive(Clone)]
pub struct Case {
    pub name: String,
    pub function: Function,
    pub inputs: Vec<Array>,
    /// The outputs, then the gradient of each float input unless the order is [`Order::Values`].
    pub expected: Vec<Array>,
    /// The most that makes sense at these inputs.
    pub order: Order,
}

/// How far to differentiate.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Order {
    Values,
    First,
    Second,
}

/// The cases of one row, with their floats as `f64` and as `f32`.
pub struct Row {
    pub name: &'static str,
    pub wide: Vec<Case>,
    pub narrow: Vec<Case>,
}

impl Row {
    pub fn cases(&self) -> impl Iterator<Item = &Case> {
        let has_floats = |case: &&Case| case.inputs.iter().any(|input| input.dtype.is_float());
        self.wide.iter().filter(has_floats).chain(&self.narrow)
    }
}

pub static ROWS: LazyLock<Vec<Row>> = LazyLock::new(|| {
    let mut text = Vec::new();
    lzma_rs::xz_decompress(&mut &include_bytes!("fixtures.txt.xz")[..], &mut text).unwrap();
    let text = String::from_utf8(text).unwrap();
    let mut rows: Vec<Row> =
        TABLE.iter().map(|&(name, _)| Row { name, wide: vec![], narrow: vec![] }).collect();
    for record in text.split("case ").skip(1) {
        let name = record.split(' ').next().unwrap();
        let index = rows.iter().position(|row| row.name == name);
        let index = index.unwrap_or_else(|| panic!("table.rs has no row {name}"));
        rows[index].wide.push(Case::parse(record, TABLE[index].1, DType::F64));
        rows[index].narrow.push(Case::parse(record, TABLE[index].1, DType::F32));
    }
    rows.iter().for_each(|row| assert!(!row.wide.is_empty(), "the fixture has no {}", row.name));
    rows
});

impl Case {
    fn parse(record: &str, function: Function, float: DType) -> Self {
        let mut lines = record.lines();
        let (name, kind) = lines.next().unwrap().rsplit_once(' ').unwrap();
        let order = match kind {
            "smooth" => Order::Second,
            "kinked" => Order::First,
            _ => Order::Values,
        };
        let (mut inputs, mut expected) = (Vec::new(), Vec::new());
        for line in lines {
            let mut words = line.split(' ');
            let [role, types, shape] = std::array::from_fn(|_| words.next().unwrap());
            let dtype = match types.split_once('/') {
                Some((wide, narrow)) => {
                    parse_dtype(if float == DType::F64 { wide } else { narrow })
                }
                None if types == "f64" => float,
                None => parse_dtype(types),
            };
            let sizes = shape.trim_matches(['[', ']']).split_terminator(',');
            let shape = sizes.map(|size| size.parse().unwrap()).collect();
            let array =
                Array { dtype, shape, values: words.map(|word| word.parse().unwrap()).collect() };
            if role == "input" { inputs.push(array) } else { expected.push(array) }
        }
        Self { name: format!("{name} {float}"), function, inputs, expected, order }
    }

    /// What rounding in the narrowest of its types accounts for.
    pub fn tolerance(&self) -> Tolerance {
        let narrow =
            self.inputs.iter().chain(&self.expected).any(|array| array.dtype == DType::F32);
        Tolerance::Within(if narrow { 1e-5 } else { 1e-10 })
    }

    pub fn evaluate(&self, view: View, order: Order, device: &Device) -> Result<Vec<Array>> {
        let order = order.min(self.order);
        let results = Derivatives::new(self.function, &self.inputs, None, view, order, device)?;
        results.into_list().iter().map(Array::read).collect()
    }
}

fn parse_dtype(name: &str) -> DType {
    let all = [DType::Bool, DType::U8, DType::I32, DType::I64, DType::F32, DType::F64];
    all.into_iter().find(|dtype| dtype.to_string() == name).unwrap()
}

/// A function's results, and as many of their derivatives as were asked for.
#[derive(Default)]
pub struct Derivatives {
    pub outputs: Vec<Tensor>,
    /// The gradients given to the outputs.
    pub seeds: Vec<Tensor>,
    /// The gradient of each float input.
    pub first: Vec<Tensor>,
    /// The gradients of `first`, weighed by [`Array::pattern`], for each float input and seed.
    pub second: Vec<Tensor>,
}

impl Derivatives {
    /// The seeds are [`Array::pattern`] unless they are given.
    pub fn new(
        function: impl Fn(&[Tensor]) -> Result<Vec<Tensor>>,
        inputs: &[Array],
        seeds: Option<&[Array]>,
        view: View,
        order: Order,
        device: &Device,
    ) -> Result<Self> {
        let place = |array: &Array, view: View, needed: Order| {
            let tensor = array.place(view, device)?;
            if order >= needed && array.dtype.is_float() { tensor.with_grad() } else { Ok(tensor) }
        };
        let inputs = inputs.iter().map(|input| place(input, view, Order::First));
        let inputs = inputs.collect::<Result<Vec<_>>>()?;
        let outputs = function(&inputs)?;
        if order == Order::Values {
            return Ok(Self { outputs, ..Self::default() });
        }

        let view = if view == View::Broadcast { View::Plain } else { view };
        let seeds = seeds.map_or_else(|| patterns(&outputs), <[Array]>::to_vec);
        let seeds = seeds.iter().map(|seed| place(seed, view, Order::Second));
        let seeds = seeds.collect::<Result<Vec<_>>>()?;
        let first = gradients(&outputs, &seeds, &inputs, order == Order::Second)?;
        let mut second = Vec::new();
        if order == Order::Second {
            let weights = patterns(&first).into_iter().map(|weight| weight.place(view, device));
            let weights = weights.collect::<Result<Vec<_>>>()?;
            second = gradients(&first, &weights, &[inputs, seeds.clone()].concat(), false)?;
        }
        Ok(Self { outputs, seeds, first, second })
    }

    pub fn into_list(self) -> Vec<Tensor> {
        [self.outputs, self.first, self.second].concat()
    }
}

pub fn patterns(tensors: &[Tensor]) -> Vec<Array> {
    tensors.iter().enumerate().map(|(number, like)| Array::pattern(like, number)).collect()
}

/// One for each of `variables` that needs one, with zeros where the outputs do not depend on it.
fn gradients(
    outputs: &[Tensor],
    seeds: &[Tensor],
    variables: &[Tensor],
    record: bool,
) -> Result<Vec<Tensor>> {
    let mut pass: Option<Backward> = None;
    for (output, seed) in outputs.iter().zip(seeds).filter(|(output, _)| output.requires_grad()) {
        pass = Some(match pass {
            Some(pass) => pass.and(output, Some(seed.clone())),
            None => Backward::seeded(output, seed.clone()),
        });
    }
    let found = pass.map(|pass| pass.record(record).run()).transpose()?.unwrap_or_default();
    let variables = variables.iter().filter(|variable| variable.requires_grad());
    variables
        .map(|variable| found.get(variable).cloned().map_or_else(|| variable.zeros_like(), Ok))
        .collect()
}
