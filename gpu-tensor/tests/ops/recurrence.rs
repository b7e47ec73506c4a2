//! Spans of LSTM and GRU steps at the sizes that cut their kernel up differently.

use gpu_tensor::fused::{LstmWeights, gru_span, lstm_span};
use gpu_tensor::{Backward, DType, Device, DeviceBuilder, Precision, Result, Tensor};

/// Steps, batch, hidden units, and whether it is masked and reversed. Among them are batches of one row
/// and of several launches, widths that fill no block, and widths that fit in only some precisions.
const SHAPES: [([usize; 3], bool); 9] = [
    ([1, 1, 1], false),
    ([5, 45, 37], true),
    ([9, 3, 160], true),
    ([1, 200, 512], false),
    ([4, 200, 512], false),
    ([3, 531, 500], true),
    ([32, 256, 256], false),
    ([2, 5000, 30], false),
    ([3, 70, 750], true),
];

/// Both results, and then every gradient.
fn results(
    device: &Device,
    gates: usize,
    ([steps, batch, hidden], is_odd): ([usize; 3], bool),
) -> Result<Vec<Vec<f32>>> {
    let host = Device::cpu().seed(1).open()?;
    let draw = |shape: &[usize], scale: f64| {
        (Tensor::randn(shape, DType::F32, &host)? * scale)?.to_device(device)
    };
    let rows = gates * hidden;
    let shapes: [&[usize]; 7] = [
        &[steps, batch, 5],
        &[batch, hidden],
        &[batch, hidden],
        &[rows, 5],
        &[rows, hidden],
        &[rows],
        &[rows],
    ];
    let scale =
        |shape: &[usize]| if shape == [rows, hidden] { (hidden as f64).powf(-0.5) } else { 0.5 };
    let inputs = shapes
        .into_iter()
        .map(|shape| draw(shape, scale(shape))?.with_grad())
        .collect::<Result<Vec<_>>>()?;
    let [x, h, c, weight_ih, weight_hh, bias_ih, bias_hh] = inputs.clone().try_into().unwrap();
    let weights =
        LstmWeights { weight_ih, weight_hh, biases: (!is_odd).then_some([bias_ih, bias_hh]) };
    let active = is_odd.then(|| draw(&[batch, steps], 1.0)?.lt(0.5)?.t()).transpose()?;
    let (hs, last) = match gates {
        3 => gru_span(&x, &h, &weights, active.as_ref(), is_odd),
        _ => lstm_span(&x, (&h, &c), &weights, active.as_ref(), is_odd),
    }?;
    let seed = draw(&[hidden, batch, steps], 1.0)?.to_dtype(hs.dtype())?.transpose(0, 2)?;
    let gradients =
        Backward::seeded(&hs, seed).and(&last, Some(draw(&[batch, hidden], 1.0)?)).run()?;
    let all =
        [&hs, &last].into_iter().chain(inputs.iter().filter_map(|input| gradients.get(input)));
    all.map(|tensor| tensor.to_dtype(DType::F32)?.to_vec()).collect()
}

fn relative_error(ours: &[f32], right: &[f32]) -> f64 {
    let norm = |values: &mut dyn Iterator<Item = f32>| {
        values.map(|it| f64::from(it).powi(2)).sum::<f64>().sqrt()
    };
    norm(&mut ours.iter().zip(right).map(|(a, b)| a - b)) / norm(&mut right.iter().copied())
}

fn assert_right(builders: &[DeviceBuilder], shapes: &[([usize; 3], bool)]) -> Result<()> {
    let (cpu, mut devices) = (Device::cpu().open()?, Vec::new());
    for (precision, tolerance) in
        [(Precision::F32, 1e-5), (Precision::Tf32, 3e-3), (Precision::Bf16, 3e-2)]
    {
        for (path, builder) in builders.iter().enumerate() {
            let device = builder.clone().guard_bytes(true).precision(precision).open()?;
            devices.push((device, tolerance, format!("{precision}, path {path}")));
        }
    }
    for (gates, &shape) in shapes.iter().flat_map(|shape| [(3, shape), (4, shape)]) {
        let right = results(&cpu, gates, shape)?;
        for (device, tolerance, way) in &devices {
            let (ours, case) =
                (results(device, gates, shape)?, format!("{way}, {gates} gates, {shape:?}"));
            for (index, (ours, right)) in ours.iter().zip(&right).enumerate() {
                let error = relative_error(ours, right);
                assert!(error < *tolerance, "{case}: result {index} is off by {error}");
            }
            // The later runs go as graphs.
            for _ in 0..2 {
                assert!(ours == results(device, gates, shape)?, "{case} does not repeat");
            }
            device.check_guards()?;
        }
    }
    Ok(())
}

#[test]
fn spans_in_lower_precisions_stay_near_f32() -> Result<()> {
    assert_right(&[Device::cpu()], &SHAPES[..3])
}

#[test]
fn a_gru_with_weights_of_two_types_gives_that_of_its_input_weight() -> Result<()> {
    let device = Device::cpu().open()?;
    let ones = |shape: &[usize], dtype| Tensor::ones(shape, dtype, &device)?.with_grad();
    for [ih, hh] in [[DType::F32, DType::Bf16], [DType::Bf16, DType::F32]] {
        let (x, h) = (ones(&[2, 2, 3], DType::F32)?, ones(&[2, 4], DType::F32)?);
        let weights = LstmWeights {
            weight_ih: ones(&[12, 3], ih)?,
            weight_hh: ones(&[12, 4], hh)?,
            biases: None,
        };
        let (hs, _) = gru_span(&x, &h, &weights, None, false)?;
        let gradients = hs.sum(..)?.backward()?;
        assert_eq!([hs.dtype(), gradients.get(&weights.weight_hh).unwrap().dtype()], [ih, hh]);
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn spans_on_a_gpu_match_the_cpu_and_repeat_on_either_path() -> Result<()> {
    assert_right(&[true, false].map(|on_chip| Device::cuda(0).recur_on_chip(on_chip)), &SHAPES)
}
