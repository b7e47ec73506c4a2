//! Cases at sizes and strides that reach each path of the CUDA back end.

use std::convert::identity;

use gpu_tensor::DType::{self, Bool, F32, F64, I32, I64, U8};
use gpu_tensor::fused::{cross_entropy, linear};
use gpu_tensor::{Device, DeviceBuilder, Generator, Precision, Result, Tensor, full_precision};

use crate::array::Tolerance::{SameBits, Scaled};
use crate::array::View::{Broadcast, Offset, Plain, Stepped, Transposed};
use crate::array::{Array, Tolerance, View, differences};
use crate::case::{Derivatives, Order};
use crate::runner::{cpu, gpu, run};
use crate::table::{Outputs, lstm};

/// Random values, which are only drawn when the case runs.
#[derive(Clone)]
pub struct Input {
    dtype: DType,
    shape: Vec<usize>,
    /// Whole numbers below this, or else real ones in `(-1, 1)`.
    below: Option<u64>,
}

pub fn real(dtype: DType, shape: &[usize]) -> Input {
    Input { dtype, shape: shape.to_vec(), below: None }
}

/// Small whole numbers add up exactly in any order, so one term missed in millions shows.
pub fn whole(dtype: DType, shape: &[usize], below: usize) -> Input {
    Input { below: Some(below as u64), ..real(dtype, shape) }
}

impl Input {
    fn draw(&self, mut state: u64) -> Array {
        Array::from_fn(self.dtype, &self.shape, |_| {
            state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            let bits = state >> 40;
            let real = bits as f64 / f64::from(1 << 23) - 1.0;
            let real =
                if self.dtype == DType::Bf16 { half::bf16::from_f64(real).into() } else { real };
            self.below.map_or(real, |below| (bits % below) as f64)
        })
    }
}

type Function = Box<dyn Fn(&[Tensor]) -> Result<Vec<Tensor>> + Sync>;

/// Changes an input or a result.
type Convert = fn(Array) -> Array;

pub struct Large {
    name: &'static str,
    inputs: Vec<Input>,
    function: Function,
    view: View,
    order: Order,
    tolerance: Tolerance,
}

impl Large {
    pub fn view(&mut self, view: View) -> &mut Self {
        self.view = view;
        self
    }

    pub fn differentiated(&mut self) -> &mut Self {
        self.order = Order::First;
        self
    }

    pub fn within(&mut self, tolerance: Tolerance) -> &mut Self {
        self.tolerance = tolerance;
        self
    }

    /// Allows for rounding, in the type of the first input.
    fn rounded(&mut self) -> &mut Self {
        self.tolerance = Scaled(if self.inputs[0].dtype == F64 { 1e-12 } else { 2e-5 });
        self
    }

    /// `convert` changes each input once it is drawn.
    fn evaluate(&self, device: &Device, convert: Convert) -> Result<Vec<Array>> {
        let inputs: Vec<_> =
            self.inputs.iter().zip(1..).map(|(input, seed)| convert(input.draw(seed))).collect();
        let results =
            Derivatives::new(&self.function, &inputs, None, self.view, self.order, device)?;
        results.into_list().iter().map(Array::read).collect()
    }
}

#[derive(Default)]
pub struct Cases(Vec<Large>);

impl Cases {
    pub fn add<T: Outputs>(
        &mut self,
        name: &'static str,
        inputs: &[Input],
        function: impl Fn(&[Tensor]) -> Result<T> + Sync + 'static,
    ) -> &mut Large {
        let function: Function = Box::new(move |inputs| function(inputs)?.list());
        let (inputs, order) = (inputs.to_vec(), Order::Values);
        self.0.push_mut(Large { name, inputs, function, view: Plain, order, tolerance: SameBits })
    }

    pub fn of(families: &[fn(&mut Self)]) -> Self {
        let mut cases = Self::default();
        families.iter().for_each(|family| family(&mut cases));
        cases
    }

    /// `tolerance` overrides the cases' own.
    pub fn compare(&self, devices: [DeviceBuilder; 2], tolerance: Option<Tolerance>) {
        self.compare_as(devices, tolerance, identity);
    }

    /// `convert` changes the inputs of the reference, and the results of the device under test.
    pub fn compare_as(
        &self,
        devices: [DeviceBuilder; 2],
        tolerance: Option<Tolerance>,
        convert: Convert,
    ) {
        run(&self.0, devices, |bench, case| {
            let shapes: Vec<_> = case.inputs.iter().take(2).map(|input| &input.shape).collect();
            let name = format!("{} {} {shapes:?} {:?}", case.name, case.inputs[0].dtype, case.view);
            bench.check(&name, || {
                let got = Vec::from_iter(
                    case.evaluate(&bench.device, identity)?.into_iter().map(convert),
                );
                let expected = case.evaluate(&bench.reference, convert)?;
                Ok(differences(&got, &expected, tolerance.unwrap_or(case.tolerance)))
            });
        });
    }
}

const FAMILIES: &[fn(&mut Cases)] =
    &[spans, maps, joins, reductions, products, rows, sorts, scatters];

#[test]
#[ignore = "needs a GPU"]
fn the_gpu_matches_the_cpu_at_large_sizes() {
    Cases::of(&[FAMILIES, &[wide_layers]].concat()).compare([gpu(), cpu()], None);
}

#[test]
fn threads_and_fusion_change_no_bit_at_large_sizes() {
    let devices = [cpu().threads(3), cpu().fusion(false)];
    Cases::of(FAMILIES).compare(devices, Some(SameBits));
}

#[test]
#[ignore = "needs a GPU"]
fn a_gpu_reduction_has_the_same_bits_whether_its_input_is_inlined_or_stored() {
    Cases::of(&[inlined_reductions]).compare([gpu(), gpu().fusion(false)], None);
}

#[test]
fn a_reduction_has_the_same_bits_whether_its_input_is_inlined_or_stored() {
    Cases::of(&[inlined_reductions]).compare([cpu(), cpu().fusion(false)], None);
}

#[test]
#[ignore = "needs a GPU"]
fn tf32_gpu_products_are_close() {
    let devices = [gpu().precision(Precision::Tf32), cpu()];
    Cases::of(&[spans, products, wide_layers]).compare(devices, Some(Scaled(1e-2)));
}

#[test]
#[ignore = "needs a GPU"]
fn a_tf32_gpu_rounds_products_except_in_a_full_precision_scope() -> Result<()> {
    let product = |device: DeviceBuilder| {
        let x = real(F32, &[512, 512]).draw(1).upload(&device.open()?)?;
        Array::read(&x.matmul(&x)?).map(|product| [product])
    };
    let (exact, tf32) = (product(cpu())?, gpu().precision(Precision::Tf32));
    let has_tf32 = cuda_sys::Context::new(0)?.architecture().has_bf16_and_tf32;
    assert_eq!(differences(&product(tf32.clone())?, &exact, Scaled(2e-5)).is_some(), has_tf32);
    assert_eq!(differences(&full_precision(|| product(tf32))?, &exact, Scaled(2e-5)), None);
    Ok(())
}

#[test]
fn a_long_product_on_the_cpu_keeps_the_small_terms_after_a_large_one() -> Result<()> {
    let (device, mut terms) = (cpu().open()?, vec![2f32.powi(-25); 1 << 15]);
    terms[0] = 1.0;
    let rows = Tensor::from_slice(&terms, &[1, terms.len()], &device)?.repeat(&[20, 1])?;
    let sums = rows.matmul(&Tensor::ones(&[terms.len(), 40], F32, &device)?)?;
    let lost = 1.0 + 2f32.powi(-10) - sums.min(..)?.item::<f32>()?;
    assert!(lost.abs() < 5e-6, "{lost}");
    Ok(())
}

fn maps(cases: &mut Cases) {
    let arithmetic = |x: &[Tensor]| Ok((&x[0] * &x[1])? + &x[0]);
    let shapes: [[&[usize]; 2]; 6] = [
        [&[257, 1028], &[257, 1028]],
        [&[263, 1021], &[263, 1021]],
        [&[257, 1028], &[1028]],
        [&[257, 1028], &[257, 1]],
        [&[7, 33, 5, 12], &[33, 1, 12]],
        [&[3, 2, 3, 2, 3, 2, 3, 5], &[2, 1, 2, 1, 2, 1, 5]],
    ];
    for [a, b] in shapes {
        for view in [Plain, Transposed, Offset] {
            cases.add("map", &[real(F32, a), real(F32, b)], arithmetic).view(view);
        }
    }
    for shape in [[129, 516], [131, 509]] {
        cases.add("map", &[real(F64, &shape), real(F64, &shape)], arithmetic);
        for dtype in [Bool, U8, I32, I64] {
            let below = if dtype == Bool { 2 } else { 200 };
            cases.add(
                "map",
                &[whole(dtype, &shape, below), whole(dtype, &shape, below)],
                arithmetic,
            );
        }
        let x = [real(F32, &shape)];
        cases.add("transpose", &x, |x| Ok(x[0].t()?.contiguous()));
        cases
            .add("cat", &x, |x| Ok([0, 1].map(|axis| Tensor::cat(&[&x[0], &x[0]], axis))))
            .differentiated();
        cases
            .add("windows", &x, |x| Ok(x[0].narrow(1, 4, 256)? * x[0].narrow(1, 9, 256)))
            .differentiated();
        cases.add("positions", &x, |x| {
            Ok(&x[0] + Tensor::arange(600, x[0].device())?.narrow(0, 5, x[0].size(1)?))
        });
    }
    for shape in [[3, 320, 528], [5, 264, 200]] {
        let crossed =
            |x: &[Tensor]| Ok([x[0].t()?.contiguous(), x[0].permute(&[2, 1, 0])?.contiguous()]);
        cases.add("tiles", &[real(F32, &shape)], crossed);
    }
    cases.add("masks", &vec![whole(Bool, &[520, 516], 2); 2], |x| {
        Ok([x[0].logical_or(&x[1]), x[0].narrow(1, 0, 512)?.logical_not()])
    });
    cases.add("casts", &[real(F32, &[4099])], |x| {
        let (huge, wild) = ((&x[0] * 1e10)?, (x[0].sqrt()? / x[0].gt(0.5))?);
        Ok([U8, I32, I64].map(|dtype| [huge.to_dtype(dtype), wild.to_dtype(dtype)]))
    });
}

/// Matrices whose rows and columns are folded by one lane, by many, and by several blocks.
const FOLDED: [[usize; 2]; 9] = [
    [50_001, 3],
    [3, 50_001],
    [1031, 37],
    [260, 1000],
    [5, 200_000],
    [100_000, 8],
    [2052, 2048],
    [4099, 1025],
    [1, 3_000_001],
];

fn joins(cases: &mut Cases) {
    // More parts than one launch takes, of which some are whole words of memory and some are not.
    let many = |x: &[Tensor]| Ok(Tensor::cat(&x.iter().cycle().take(40).collect::<Vec<_>>(), 0));
    for dtype in [F32, U8] {
        let parts = [1200, 8, 0, 3, 13].map(|rows| whole(dtype, &[rows, 6], 200));
        cases.add("cat of many", &parts, many).within(SameBits);
        let rows = |x: &[Tensor]| Ok(Tensor::stack(&x[0].narrow(2, 16, 48)?.unbind(1)?, 1));
        cases.add("rows of words", &[whole(dtype, &[90, 20, 80], 200)], rows);
    }
}

fn reductions(cases: &mut Cases) {
    let sums = |x: &[Tensor]| Ok([x[0].sum(0), x[0].sum(1), x[0].sum(..)]);
    let extremes = |x: &[Tensor]| Ok([x[0].max(0), x[0].min(1), x[0].argmax(1), x[0].argmin(..)]);
    for shape in FOLDED {
        cases.add("sums", &[whole(F32, &shape, 4)], sums);
    }
    for shape in [[260, 1000], [7, 40_001], [40_001, 7]] {
        for view in [Transposed, Offset, Broadcast] {
            cases.add("sums", &[whole(F32, &shape, 4)], sums).view(view);
        }
        for dtype in [F64, U8] {
            cases.add("sums", &[whole(dtype, &shape, 200)], sums);
        }
        cases.add("extremes", &[real(F32, &shape)], extremes);
    }
    cases.add("extremes", &[whole(I32, &[301, 1000], 5000)], extremes);
    for shape in [[16, 33, 28, 28], [9, 5, 61, 67]] {
        let channels = |x: &[Tensor]| Ok([x[0].sum([0, 2, 3]), x[0].sum(1), x[0].sum([0, 2])]);
        cases.add("channels", &[whole(F32, &shape, 4)], channels);
    }
    let near_one = |x: &[Tensor]| Ok(((&x[0] * 0.01)? + 1)?.prod(1));
    cases.add("prod", &[real(F64, &[3, 40_001])], near_one).differentiated().tolerance =
        Scaled(1e-10);
    cases.add("constant", &[real(F32, &[1000, 301])], |x| Ok(x[0].full_like(2)?.sum(..)));
}

fn inlined_reductions(cases: &mut Cases) {
    for [rows, columns] in FOLDED.into_iter().filter(|[rows, columns]| rows * columns <= 1 << 20) {
        let inputs = [real(F32, &[rows, columns]), real(F32, &[columns])];
        for view in [Plain, Stepped] {
            let sums = |x: &[Tensor]| {
                let terms = || (&x[0] * &x[1])?.tanh();
                Ok([terms()?.sum(0), terms()?.sum(1), terms()?.sum(..)])
            };
            cases.add("inlined", &inputs, sums).view(view);
        }
    }
}

fn products(cases: &mut Cases) {
    // On a GPU the last five have a side so short, or so long, that they take other paths.
    let sizes = [
        (F32, [128, 256, 64]),
        (F32, [67, 129, 35]),
        (F64, [67, 129, 35]),
        (F32, [201, 10, 300]),
        (F32, [21, 1600, 10]),
        (F32, [5, 20_000, 6]),
        (F32, [7, 528, 512]),
        (F64, [9, 512, 35]),
    ];
    for (dtype, [m, k, n]) in sizes {
        let inputs = [[m, k], [k, n], [k, m], [n, k]].map(|shape| real(dtype, &shape));
        let transpositions = |x: &[Tensor]| {
            let (a, b) = (x[2].t()?, x[3].t()?);
            Ok([x[0].matmul(&x[1]), x[0].matmul(&b), a.matmul(&x[1]), a.matmul(&b)])
        };
        let layer = [real(dtype, &[3, m, k]), real(dtype, &[n, k]), real(dtype, &[n])];
        for view in [Plain, Offset, Transposed] {
            cases
                .add("transpositions", &inputs, transpositions)
                .view(view)
                .differentiated()
                .rounded();
            let biased = |x: &[Tensor]| Ok(linear(&x[0], &x[1], Some(&x[2])));
            cases.add("linear", &layer, biased).view(view).differentiated().rounded();
        }
    }
    let shapes: [[&[usize]; 2]; 9] = [
        [&[70, 1 << 14], &[1 << 14, 33]],
        [&[5, 33, 65], &[5, 65, 17]],
        [&[33, 65], &[5, 65, 17]],
        [&[3, 1, 32, 64], &[4, 64, 16]],
        [&[70_000, 2, 3], &[70_000, 3, 2]],
        [&[2, 20_001], &[20_001, 3]],
        [&[301, 1001], &[1001]],
        [&[1001], &[1001, 301]],
        [&[301, 1], &[1, 257]],
    ];
    for [a, b] in shapes {
        for view in [Plain, Offset] {
            let product = |x: &[Tensor]| Ok(x[0].matmul(&x[1]));
            cases
                .add("matmul", &[real(F32, a), real(F32, b)], product)
                .view(view)
                .differentiated()
                .rounded();
        }
    }
    let deep = [real(F64, &[256, 1 << 14]), real(F64, &[1 << 14, 256])];
    cases.add("deep", &deep, |x| Ok(x[0].matmul(&x[1]))).rounded();
    let heads = |x: &[Tensor]| Ok(x[0].transpose(0, 1)?.matmul(&x[0].permute(&[1, 2, 0])?));
    cases.add("heads", &[real(F32, &[37, 6, 20])], heads).differentiated().rounded();
}

/// A few rows, with about as many columns as fill an H100. Each weight is read both ways, and twice.
fn wide_layers(cases: &mut Cases) {
    for [m, k, n] in
        [[50, 516, 4100], [3, 4100, 516], [56, 3840, 640], [13, 1024, 8192], [21, 260, 4068]]
    {
        let inputs = [real(F32, &[m, k]), real(F32, &[n, k]), real(F32, &[n])];
        let twice = |x: &[Tensor]| Ok([Some(&x[2]), None].map(|bias| linear(&x[0], &x[1], bias)));
        cases.add("wide", &inputs, twice).differentiated().rounded();
    }
}

fn rows(cases: &mut Cases) {
    for [rows, columns] in [[1003, 10], [9, 1024], [11, 2000], [3, 20_000]] {
        for dtype in [F32, F64] {
            let inputs = [real(dtype, &[rows, columns]), whole(I64, &[rows], columns)];
            let softmax =
                |x: &[Tensor]| Ok([x[0].softmax(1), x[0].log_softmax(1), x[0].softmax(0)]);
            cases.add("softmax", &inputs[..1], softmax).differentiated().rounded();
            let loss = |x: &[Tensor]| Ok(cross_entropy(&(&x[0] * 8)?, &x[1], Some(3)));
            cases.add("cross_entropy", &inputs, loss).differentiated().rounded();
        }
    }
}

fn sorts(cases: &mut Cases) {
    for shape in [[1003, 10], [5, 257], [3, 4096], [3, 4097], [70, 128], [2, 40_000], [1, 600_003]]
    {
        let sorted = |x: &[Tensor]| Ok([x[0].sort(1, false), x[0].sort(1, true), x[0].topk(7, 1)]);
        cases.add("sort", &[real(F32, &shape)], sorted).differentiated();
        cases.add("sort", &[whole(U8, &shape, 5)], sorted);
        let wide =
            |x: &[Tensor]| Ok([x[0].sort(1, true), (&x[1] - 1000)?.topk(x[1].size(1)? / 5, 1)]);
        cases.add("sort", &[real(F64, &shape), whole(I64, &shape, 3000)], wide);
        let totals = |x: &[Tensor]| Ok([x[0].cumsum(1), x[0].cumsum(0)]);
        cases.add("cumsum", &[whole(F32, &shape, 9)], totals).differentiated();
        cases.add("cumsum", &[whole(I32, &shape, 1 << 20)], totals);
        // Factors of -1 and 1 multiply exactly in any order.
        let products = |x: &[Tensor]| Ok(((&x[0] * 2)? - 1)?.cumprod(1));
        cases.add("cumprod", &[whole(F32, &shape, 2)], products).differentiated();
        let vast = |x: &[Tensor]| Ok(x[0].full_like(1e30)?.pad(1, [1, 0], 0)?.cumprod(1));
        cases.add("cumprod after a zero", &[real(F32, &shape)], vast);
        let maxima = |x: &[Tensor]| Ok([x[0].cummax(1), x[0].cummax(0)]);
        cases.add("cummax", &[real(F32, &shape)], maxima);
        cases.add("cummax", &[whole(U8, &shape, 200)], maxima);
    }
}

fn scatters(cases: &mut Cases) {
    let draws = |x: &[Tensor]| Ok(Generator::new(5).multinomial(&x[0], 3000));
    cases.add("multinomial", &[whole(F32, &[110, 20_001], 3)], draws);
    let sizes = [
        (1, 4, 70_000),
        (3, 1, 100_000),
        (65, 128, 5000),
        (5000, 3, 20_001),
        (7, 70_001, 9),
        (70_000, 1, 1_100_000),
    ];
    for (entries, width, count) in sizes {
        let inputs = [
            whole(F32, &[entries, width], 9),
            whole(I64, &[count], entries),
            whole(F32, &[count, width], 9),
        ];
        let skewed = |x: &[Tensor]| {
            let index = x[1].square()?.floor_div(x[0].size(0)? as i64)?;
            Ok(x[0].index_add(0, &index, &x[2]))
        };
        cases.add("skewed", &inputs, skewed);
        let add = |x: &[Tensor]| Ok(x[0].index_add(0, &x[1], &x[2]));
        cases.add("index_add", &inputs, add).differentiated();
        cases
            .add("index_select", &inputs[..2], |x| Ok(x[0].index_select(0, &x[1])))
            .differentiated();
    }
    for (entries, count) in [(7, 3000), (900, 101)] {
        let inputs = [whole(F32, &[3, 8, entries], 9), whole(I64, &[count], entries)];
        cases.add("columns", &inputs, |x| Ok(x[0].index_select(2, &x[1]))).differentiated();
    }
    for (dtype, view) in [(F32, Plain), (F32, Transposed), (F64, Stepped), (I32, Offset)] {
        let inputs = [
            whole(dtype, &[9, 13, 11], 99),
            whole(I64, &[9, 1001, 11], 13),
            whole(dtype, &[9, 1001, 11], 99),
        ];
        let both = |x: &[Tensor]| Ok([x[0].gather(1, &x[1]), x[0].scatter_add(1, &x[1], &x[2])]);
        cases.add("gather and scatter", &inputs, both).view(view).differentiated();
    }
}

fn spans(cases: &mut Cases) {
    let sizes =
        [(F32, [7, 32, 24, 64]), (F32, [5, 13, 9, 35]), (F32, [1, 1, 5, 16]), (F64, [3, 6, 9, 20])];
    for (dtype, [steps, batch, features, hidden]) in sizes {
        let (state, gates) = ([batch, hidden], 4 * hidden);
        let shapes: [&[usize]; 7] = [
            &[steps, batch, features],
            &state,
            &state,
            &[gates, features],
            &[gates, hidden],
            &[gates],
            &[gates],
        ];
        let names = ["lstm", "lstm unbiased", "lstm masked", "lstm masked unbiased"];
        for (variant, name) in names.into_iter().enumerate() {
            let mut inputs =
                shapes.map(|shape| real(dtype, shape))[..7 - 2 * (variant % 2)].to_vec();
            inputs.extend((variant >= 2).then(|| whole(Bool, &[steps, batch], 2)));
            let both_ways = |x: &[Tensor]| {
                // Weights of this size keep rounding errors from growing with each step.
                let mut x = x.to_vec();
                x[4] = (&x[4] * 0.125)?;
                Ok([lstm(&x, false), lstm(&x, true)])
            };
            cases.add(name, &inputs, both_ways).differentiated().rounded();
        }
    }
}
