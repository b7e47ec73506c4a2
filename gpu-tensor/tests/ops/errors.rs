//! Bad arguments and bad data.

use gpu_tensor::Interpolation::Linear;
use gpu_tensor::fused::{cross_entropy, linear};
use gpu_tensor::{DType, Device, Error, Parameter, Result, Tensor};

use crate::runner::{cpu, gpu};

/// Asserts that the call is refused at its own line, in words that include each of the texts.
macro_rules! assert_refused {
    ($($call:expr => [$($text:literal),+];)+) => {$({
        let error = $call.map(drop).expect_err(stringify!($call));
        let Error::Invalid { site, .. } = &error else { panic!("{error}") };
        let source = include_str!("errors.rs").lines().nth(site.line() as usize - 1);
        let is_here = site.file() == file!() && [$($text),+].iter().all(|text| source.unwrap().contains(text));
        assert!(is_here, "{} blames another line: {error}", stringify!($call));
        $(assert!(error.to_string().contains($text), "{:?} is missing from: {error}", $text);)+
    })+};
}

#[test]
fn shape_errors_name_both_shapes_and_the_callers_line() -> Result<()> {
    let device = cpu().open()?;
    let [a, b] = [[2, 3], [4, 5]].map(|shape| Tensor::ones(&shape, DType::F32, &device).unwrap());
    let index = Tensor::zeros(&[4, 5], DType::I64, &device)?;
    let (mask, list) = (b.gt(0)?, index.select(0, 0)?);
    assert_refused! {
        &a + &b => ["[2, 3]", "[4, 5]"];
        a.maximum(&b) => ["[2, 3]", "[4, 5]"];
        a.masked_fill(&mask, 0) => ["masked_fill at", "[2, 3]", "[4, 5]"];
        a.sum(..)?.item::<i64>() => ["item at", "f32, not i64"];
        a.pow(&b) => ["[2, 3]", "[4, 5]"];
        a.remainder(&b) => ["[2, 3]", "[4, 5]"];
        a.lerp(&b, 0.5) => ["[2, 3]", "[4, 5]"];
        a.masked_fill(&mask, 0) => ["[2, 3]", "[4, 5]"];
        a.matmul(&b) => ["[2, 3]", "[4, 5]"];
        linear(&a, &b, None) => ["[2, 3]", "[4, 5]"];
        a.reshape(&[4, 5]) => ["[2, 3]", "[4, 5]"];
        a.expand(&[4, 5]) => ["[2, 3]", "[4, 5]"];
        Tensor::cat(&[&a, &b], 0) => ["[2, 3]", "[4, 5]"];
        Tensor::stack(&[&a, &b], 0) => ["[2, 3]", "[4, 5]"];
        a.gather(1, &index) => ["[2, 3]", "[4, 5]"];
        b.scatter_add(1, &index, &a) => ["[2, 3]", "[4, 5]"];
        a.index_add(0, &list, &b) => ["[5, 3]", "[4, 5]"];
        cross_entropy(&a, &list, None) => ["[2, 3]", "[5]"];
    }
    Ok(())
}

#[test]
fn bad_arguments_are_refused_with_their_cause() -> Result<()> {
    let device = cpu().open()?;
    let x = Tensor::ones(&[2, 3], DType::F32, &device)?;
    let (whole, empty) = (x.to_dtype(DType::I32)?, x.narrow(1, 0, 0)?);
    let elsewhere = x.to_device(&cpu().open()?)?;
    assert_refused! {
        x.sum(2) => ["axis 2", "[2, 3]"];
        x.sum([1, -1]) => ["twice"];
        x.softmax(-3) => ["axis -3", "[2, 3]"];
        x.argmax(5) => ["axis 5"];
        x.transpose(0, 2) => ["axis 2"];
        x.permute(&[0, 0]) => ["[0, 0]"];
        x.squeeze(0) => ["size 1"];
        x.narrow(1, 2, usize::MAX) => ["out of range"];
        x.slice(1, .., 0) => ["step"];
        x.select(0, -3) => ["index -3"];
        x.split(&[1, 1], 1) => ["[1, 1]", "[2, 3]"];
        x.chunk(0, 1) => ["count"];
        x.norm(f64::NAN, ..) => ["norm", "NaN"];
        x.std(2, 1) => ["std", "axis 2"];
        x.cumsum(2) => ["cumsum", "axis 2"];
        x.sort(2, false) => ["sort", "axis 2"];
        x.topk(4, 1) => ["k is 4", "[2, 3]"];
        x.flip([0, 0]) => ["flip", "twice"];
        x.repeat(&[2]) => ["[2]", "[2, 3]"];
        x.repeat(&[usize::MAX, 2]) => ["repeat", "too many"];
        x.pad(0, [usize::MAX, 1], 0) => ["pad", "too many"];
        x.pad_reflect(1, [0, 3]) => ["too short", "[2, 3]"];
        x.select(0, 0)?.tril(0) => ["matrices", "[3]"];
        x.interpolate(&[1, 1, 1], Linear) => ["[1, 1, 1]", "[2, 3]"];
        x.interpolate(&[usize::MAX], Linear) => ["interpolate", "too many"];
        empty.interpolate(&[4], Linear) => ["[2, 0]", "[4]"];
        whole.interpolate(&[4], Linear) => ["floats"];
        whole.masked_fill(&x.gt(0)?, f64::INFINITY) => ["masked_fill", "out of range"];
        Tensor::randint(3..3, &[2], &device) => ["3..3"];
        Tensor::randint(i64::MIN..1, &[2], &device) => ["randint"];
        x.clamp(1, 0) => ["empty"];
        x.if_else(1, 0) => ["bool", "f32"];
        x.index_select(0, &x) => ["integers", "f32"];
        &x + &elsewhere => ["device"];
        empty.max(1) => ["empty"];
        empty.index_select(1, &whole) => ["empty"];
        empty.multinomial(1) => ["nothing to choose"];
        x.gt(0)? - x.lt(0) => ["sub", "bool"];
        -x.gt(0)? => ["neg", "bool"];
        whole.mean(..) => ["floats", "i32"];
        whole.floor_div(0) => ["other than 0"];
        &whole + i64::MAX => ["out of range"];
        Tensor::cat(&[&x; 0], 0) => ["cat"];
        Tensor::zeros(&[usize::MAX, 2], DType::F32, &device) => ["zeros"];
        Tensor::rand(&[2], DType::I64, &device) => ["floats"];
    }
    Ok(())
}

#[test]
fn bad_data_is_reported_at_the_next_read_and_stops_updates() -> Result<()> {
    survives_bad_data(&cpu().open()?)
}

#[test]
#[ignore = "needs a GPU"]
fn bad_data_on_a_gpu_is_reported_at_the_next_read_and_stops_updates() -> Result<()> {
    survives_bad_data(&gpu().open()?)
}

fn survives_bad_data(device: &Device) -> Result<()> {
    let x = Tensor::from_slice(&[1f32, 2.0, 3.0, 4.0, 5.0, 6.0], &[2, 3], device)?;
    let weight = Parameter::new(x.clone())?;
    let check = |name: &str, text: &str, call: &dyn Fn() -> Result<Tensor>| -> Result<()> {
        let live = device.memory().live;
        let spoiled = call()?;
        weight.assign((weight.tensor() + 1)?)?;
        let error = spoiled.to_bytes().expect_err(name);
        let Error::BadData { op, site, reason, .. } = &error else { panic!("{error}") };
        assert!(
            *op == name && site.file() == file!() && reason.contains(text),
            "{name}, {text}: {error}"
        );
        assert_eq!(
            weight.tensor().to_vec::<f32>()?,
            x.to_vec::<f32>()?,
            "{name} let an update through"
        );
        drop(spoiled);
        assert_eq!(device.memory().live, live);
        device.check_guards()
    };

    for bad in [3, -1, 1 << 32, i64::MIN] {
        let (index, text) = (Tensor::from_slice(&[1, bad], &[2], device)?, &bad.to_string());
        let column = index.unsqueeze(1)?;
        check("gather", text, &|| x.gather(1, &column))?;
        check("index_select", text, &|| x.index_select(1, &index))?;
        check("scatter_add", text, &|| x.scatter_add(1, &column, &x))?;
        check("index_add", text, &|| x.index_add(1, &index, &x.narrow(1, 0, 2)?))?;
        check("one_hot", text, &|| index.one_hot(3, DType::F32))?;
        check("cross_entropy", text, &|| cross_entropy(&x, &index, Some(-100)))?;
    }
    for bad in [[1.0, -1.0], [1.0, f32::NAN], [f32::INFINITY, 1.0], [0.0, 0.0]] {
        let weights = Tensor::from_slice([[1.0, 1.0], bad].as_flattened(), &[2, 2], device)?;
        check("multinomial", "row 1", &|| weights.multinomial(3))?;
    }

    weight.assign((weight.tensor() + 1)?)?;
    assert_eq!(weight.tensor().sum(..)?.item::<f32>()?, 27.0);
    Ok(())
}
