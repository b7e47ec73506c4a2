//! What every row of the table is held to.

use gpu_tensor::{DType, Device, Result, Tensor};

use crate::array::{Array, Tolerance, View, differences};
use crate::case::{Case, Derivatives, Order, ROWS, patterns};
use crate::runner::{Bench, cpu, gpu, run};

const VIEWS: [View; 5] =
    [View::Transposed, View::Offset, View::Stepped, View::Broadcast, View::Lazy];

#[test]
fn values_and_gradients_match_pytorch() {
    run(&ROWS, [cpu(), cpu()], |bench, row| {
        for case in row.cases() {
            bench.check(&case.name, || {
                let got = case.evaluate(View::Plain, Order::First, &bench.device)?;
                Ok(differences(&got, &case.expected, case.tolerance()))
            });
        }
    });
}

/// Compares `case` in `view` on the device with the same values in `plain` on the reference.
pub fn compare(
    bench: &Bench<'_>,
    case: &Case,
    [view, plain]: [View; 2],
    order: Order,
    tolerance: Tolerance,
) {
    let mut case = case.clone();
    if view == View::Broadcast {
        case.inputs = case.inputs.iter().map(Array::with_equal_entries).collect();
    }
    bench.check(&format!("{} {view:?}", case.name), || {
        let got = case.evaluate(view, order, &bench.device)?;
        Ok(differences(&got, &case.evaluate(plain, order, &bench.reference)?, tolerance))
    });
}

#[test]
fn strided_views_give_the_same_results() {
    run(&ROWS, [cpu(), cpu()], |bench, row| {
        for (case, view) in row.cases().flat_map(|case| VIEWS.map(|view| (case, view))) {
            compare(bench, case, [view, View::Plain], Order::Second, case.tolerance());
        }
    });
}

#[test]
fn fusion_changes_no_bit() {
    run(&ROWS, [cpu(), cpu().fusion(false)], |bench, row| {
        for case in row.cases() {
            for view in [View::Plain, View::Transposed, View::Lazy] {
                compare(bench, case, [view; 2], Order::Second, Tolerance::SameBits);
            }
        }
    });
}

#[test]
fn the_dry_run_gives_the_same_shapes_and_types() {
    run(&ROWS, [Device::dry_run(), cpu()], |bench, row| {
        for case in row.cases() {
            compare(bench, case, [View::Plain; 2], Order::Second, Tolerance::AnyValues);
        }
    });
}

/// Every case in `f32`. Each new expression takes time to compile, so only a row's first case also
/// runs in `f64`, to the second order, and on views.
#[test]
#[ignore = "needs a GPU"]
fn the_gpu_matches_the_cpu_on_the_table() {
    // The longest rows are the last, and should start first.
    let rows: Vec<_> = ROWS.iter().rev().enumerate().collect();
    run(&rows, [gpu(), cpu()], |bench, &(number, row)| {
        let check = |case: &Case, view, order| {
            compare(bench, case, [view, View::Plain], order, case.tolerance())
        };
        row.narrow.iter().for_each(|case| check(case, View::Plain, Order::First));
        check(&row.wide[0], View::Plain, Order::Second);
        check(&row.narrow[0], View::Transposed, Order::First);
        check(&row.narrow[0], VIEWS[1 + number % 4], Order::First);
    });
}

#[test]
fn first_and_second_gradients_match_finite_differences() {
    run(&ROWS, [cpu(), cpu()], |bench, row| {
        for case in row.wide.iter().filter(|case| case.order == Order::Second) {
            bench.check(&case.name, || against_finite_differences(case, bench));
        }
    });
}

/// The seeds are variables too, since a gradient of gradients flows back through them.
fn against_finite_differences(case: &Case, bench: &Bench<'_>) -> Result<Option<String>> {
    let read = |tensors: &[Tensor]| tensors.iter().map(Array::read).collect::<Result<Vec<_>>>();
    let exact = Derivatives::new(
        case.function,
        &case.inputs,
        None,
        View::Plain,
        Order::Second,
        &bench.device,
    )?;
    let (seeds, weights) = (read(&exact.seeds)?, patterns(&exact.first));
    let weighed = |tensors: &[Tensor], weights: &[Array]| -> Result<f64> {
        let pairs =
            read(tensors)?.into_iter().zip(weights).filter(|(array, _)| array.dtype.is_float());
        Ok(pairs
            .flat_map(|(array, weight)| array.values.into_iter().zip(&weight.values))
            .map(|(a, b)| a * b)
            .sum())
    };
    let at = |variables: &[Array], order| {
        let (inputs, seeds) = variables.split_at(case.inputs.len());
        Derivatives::new(case.function, inputs, Some(seeds), View::Plain, order, &bench.reference)
    };
    let first =
        slopes(&case.inputs, |inputs| weighed(&at(inputs, Order::Values)?.outputs, &seeds))?;
    let variables = [&case.inputs[..], &seeds].concat();
    let second =
        slopes(&variables, |variables| weighed(&at(variables, Order::First)?.first, &weights))?;
    let exact = read(&[exact.first, exact.second].concat())?;
    Ok(differences(&exact, &[first, second].concat(), Tolerance::Within(1e-6)))
}

/// Central differences of `function`, for each of `variables` that holds floats.
fn slopes(variables: &[Array], function: impl Fn(&[Array]) -> Result<f64>) -> Result<Vec<Array>> {
    const STEP: f64 = 1e-6;
    let (mut moved, mut slopes) = (variables.to_vec(), Vec::new());
    for (number, variable) in
        variables.iter().enumerate().filter(|(_, array)| array.dtype == DType::F64)
    {
        let mut slope = variable.clone();
        for (element, &value) in variable.values.iter().enumerate() {
            let mut at = |value| {
                moved[number].values[element] = value;
                function(&moved)
            };
            slope.values[element] = (at(value + STEP)? - at(value - STEP)?) / (2.0 * STEP);
            moved[number].values[element] = value;
        }
        slopes.push(slope);
    }
    Ok(slopes)
}
