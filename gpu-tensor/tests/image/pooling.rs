//! Pooling and its first two gradients against a list of each window's elements.

use gpu_tensor::fused::{PoolOptions, adaptive_avg_pool, adaptive_max_pool, avg_pool, max_pool};
use gpu_tensor::{Backward, DType, Device, Result, Tensor};
use proptest::prelude::*;

use crate::{Outcome, Stored, check_all, check_layout, compare, config, guarded, noise, sample};

#[derive(Clone, Copy, Debug)]
struct Axis {
    len: usize,
    /// Of a window, or of an adaptive result.
    size: usize,
    stride: usize,
    dilation: usize,
    padding: usize,
}

#[derive(Clone, Debug)]
struct Case {
    max: bool,
    adaptive: bool,
    ceil_mode: bool,
    count_include_pad: bool,
    dtype: DType,
    /// The batch and the channels.
    planes: [usize; 2],
    axes: Vec<Axis>,
    /// The input, and the gradients that come back.
    stored: [Stored; 2],
}

/// The offsets in a plane that a window holds, and what its average divides by.
type Window = (Vec<usize>, usize);

fn cases() -> impl Strategy<Value = Case> {
    let axis = (1..12usize, 1..6usize, 1..4usize, 1..4usize, 0..3usize).prop_map(
        |(len, size, stride, dilation, padding)| Axis {
            len,
            size,
            stride,
            dilation,
            padding: padding.min(size / 2),
        },
    );
    let dtype = prop::sample::select(&[DType::F32, DType::F32, DType::F32, DType::F64]);
    let planes = (1..3usize, prop::sample::select(&[1usize, 3, 4, 6, 8]));
    let stored =
        [prop_oneof![Just(Stored::ChannelsLast), Stored::any()].boxed(), Stored::any().boxed()];
    let axes = prop::collection::vec(axis, 1..=2);
    (any::<[bool; 3]>(), prop::bool::weighted(0.3), dtype, planes, axes, stored)
        .prop_map(
            |([max, ceil_mode, count_include_pad], adaptive, dtype, planes, mut axes, stored)| {
                if !max {
                    axes.iter_mut().for_each(|axis| axis.dilation = 1);
                }
                let planes = planes.into();
                Case { max, adaptive, ceil_mode, count_include_pad, dtype, planes, axes, stored }
            },
        )
        .prop_filter("no window fits", |case| !case.windows().is_empty())
}

/// Windows with as many taps as a byte can name, and with more.
fn wide_cases() -> Vec<Case> {
    let case = |size, stored| Case {
        max: true,
        adaptive: false,
        ceil_mode: false,
        count_include_pad: true,
        dtype: DType::F32,
        planes: [2, 4],
        axes: vec![Axis { len: 30, size, stride: 3, dilation: 1, padding: 2 }; 2],
        stored: [stored; 2],
    };
    let layouts = [Stored::ChannelsFirst, Stored::ChannelsLast];
    [16, 19].into_iter().flat_map(|size| layouts.map(|stored| case(size, stored))).collect()
}

impl Case {
    fn windows_along(&self, axis: &Axis) -> Vec<Window> {
        let Axis { len, size, stride, dilation, padding } = *axis;
        if self.adaptive {
            let part = |at: usize| at * len / size..((at + 1) * len).div_ceil(size);
            return (0..size).map(|at| (part(at).collect(), part(at).len())).collect();
        }
        let overhang = if self.ceil_mode { stride - 1 } else { 0 };
        let fits = |start: &usize| start + (size - 1) * dilation < len + 2 * padding + overhang;
        let window = |start: usize| {
            let places = (0..size).map(|tap| start + tap * dilation);
            let padded = places.clone().filter(|&place| place < len + 2 * padding).count();
            let indices = places.filter_map(|place| place.checked_sub(padding));
            let inside: Vec<_> = indices.filter(|&index| index < len).collect();
            let divisor = if self.count_include_pad { padded } else { inside.len() };
            (inside, divisor)
        };
        (0..len + padding).step_by(stride).take_while(fits).map(window).collect()
    }

    fn windows(&self) -> Vec<Window> {
        self.axes.iter().fold(vec![(vec![0], 1)], |outer, axis| {
            let inner = self.windows_along(axis);
            let join = |(rows, a): &Window, (columns, b): &Window| {
                let row = |row| columns.iter().map(move |column| row * axis.len + column);
                (rows.iter().flat_map(row).collect(), a * b)
            };
            outer.iter().flat_map(|outer| inner.iter().map(|inner| join(outer, inner))).collect()
        })
    }

    fn run<const N: usize>(&self, input: &Tensor) -> Result<Tensor> {
        let axes: [Axis; N] = std::array::from_fn(|axis| self.axes[axis]);
        let size = axes.map(|axis| axis.size);
        let options = PoolOptions::new(size)
            .stride(axes.map(|axis| axis.stride))
            .dilation(axes.map(|axis| axis.dilation))
            .padding(axes.map(|axis| axis.padding))
            .ceil_mode(self.ceil_mode)
            .count_include_pad(self.count_include_pad);
        match (self.max, self.adaptive) {
            (true, false) => max_pool(input, options),
            (false, false) => avg_pool(input, options),
            (true, true) => adaptive_max_pool(input, size),
            (false, true) => adaptive_avg_pool(input, size),
        }
    }

    /// For each result, the elements of `x` that it is made of, and their weights.
    fn terms(&self, x: &[f64]) -> Vec<Vec<(usize, f64)>> {
        let (windows, area) = (self.windows(), self.axes.iter().map(|axis| axis.len).product());
        let terms = |plane: usize, (offsets, divisor): &Window| {
            let offsets = offsets.iter().map(|offset| plane + offset);
            if !self.max {
                return offsets.map(|at| (at, 1.0 / *divisor as f64)).collect();
            }
            let winner =
                |best: usize, at: usize| if x[at] > x[best] || x[at].is_nan() { at } else { best };
            offsets.reduce(winner).map(|at| (at, 1.0)).into_iter().collect()
        };
        let planes = (0..x.len()).step_by(area);
        planes.flat_map(|plane| windows.iter().map(move |window| terms(plane, window))).collect()
    }

    fn check(&self, device: &Device) -> Outcome {
        let shape: Vec<_> =
            self.planes.into_iter().chain(self.axes.iter().map(|a| a.len)).collect();
        // Few distinct values, so that there are ties, and some that are not numbers.
        let coarse = |value: f64| match value {
            0.97.. if self.max && self.axes[0].size < 16 => f64::NAN,
            ..-0.6 if self.max => f64::NEG_INFINITY,
            _ => (value * self.axes[0].size.pow(2) as f64).round(),
        };
        let x: Vec<_> = noise(&shape, 0).into_iter().map(coarse).collect();
        let terms = self.terms(&x);
        let pooled = |x: &[f64], nothing: f64| -> Vec<f64> {
            let sum = |terms: &Vec<(usize, f64)>| {
                terms.iter().map(|&(at, weight)| x[at] * weight).reduce(|a, b| a + b)
            };
            terms.iter().map(|terms| sum(terms).unwrap_or(nothing)).collect()
        };
        let (seeds, probes) = (noise(&[terms.len()], 1), noise(&shape, 2));
        let mut slopes = vec![0.0; x.len()];
        for (terms, seed) in terms.iter().zip(&seeds) {
            terms.iter().for_each(|&(at, weight)| slopes[at] += seed * weight);
        }

        let input = self.stored[0].tensor(&x, &shape, self.dtype, device)?.with_grad()?;
        let output =
            if self.axes.len() == 1 { self.run::<1>(&input) } else { self.run::<2>(&input) }?;
        compare("the output", &output, &pooled(&x, f64::NEG_INFINITY), 1e-6)?;
        check_layout("the output", &output, input.is_channels_last())?;

        let seed =
            self.stored[1].tensor(&seeds, output.shape(), self.dtype, device)?.with_grad()?;
        let first = Backward::seeded(&output, seed.clone()).record(true).run()?;
        let slope = first.get(&input).ok_or("the gradient is missing")?;
        compare("the gradient", slope, &slopes, 1e-6)?;
        // The gradient of a whole plane's mean is a broadcast.
        if self.max || terms.len() > shape[0] * shape[1] {
            check_layout("the gradient", slope, input.is_channels_last())?;
        }

        let probe = self.stored[1].tensor(&probes, &shape, self.dtype, device)?;
        let second = Backward::seeded(slope, probe).run()?;
        let curvature = second.get(&seed).ok_or("the second gradient is missing")?;
        compare("the second gradient", curvature, &pooled(&probes, 0.0), 1e-6)?;
        Ok(device.check_guards()?)
    }
}

proptest! {
    #![proptest_config(config(1000))]

    #[test]
    fn pooling_matches_the_definition(case in cases()) {
        case.check(&guarded(Device::cpu())).map_err(|error| TestCaseError::fail(error.to_string()))?;
    }
}

#[test]
fn wide_windows_remember_their_maxima() {
    let device = guarded(Device::cpu());
    check_all(&wide_cases(), |case| case.check(&device));
}

#[test]
fn a_maximum_keeps_one_byte_a_result_for_its_gradient() -> Outcome {
    let device = Device::dry_run().open()?;
    let input = Tensor::randn(&[8, 16, 64, 64], DType::F32, &device)?.with_grad()?;
    input.realize()?;
    let before = device.memory().live;
    let output = max_pool::<2>(&input, PoolOptions::new(2))?;
    assert_eq!(device.memory().live - before, 5 * output.len());
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_pooling_matches_the_definition() {
    let device = guarded(Device::cuda(0));
    check_all(&[sample(cases(), 50), wide_cases()].concat(), |case| case.check(&device));
}
