//! Printing tensors.

use gpu_tensor::{DType, Result, Tensor};

use crate::runner::cpu;

/// All but the last line, which describes the tensor.
fn values(text: String) -> String {
    text.rsplit_once('\n').unwrap().0.to_owned()
}

#[test]
fn values_are_shown_in_aligned_rows_above_the_description() -> Result<()> {
    let x = Tensor::from_slice(&[1.5f32, -20.0, f32::NAN, 0.0], &[2, 2], &cpu().open()?)?;
    let text = "[[  1.5000,      NaN],\n [-20.0000,   0.0000]]\nTensor([2, 2], f32, cpu)";
    assert_eq!(x.t()?.to_string(), text);
    assert_eq!(values(format!("{:.1}", x.select(0, 0)?)), "[  1.5, -20.0]");
    assert_eq!(values(format!("{:.1}", (x.select(0, 0)? * 1e-9)?)), "[ 1.5e-9, -2.0e-8]");
    assert_eq!(
        values(x.gt(0)?.reshape(&[2, 1, 2])?.to_string()),
        "[[[ true, false]],\n\n [[false, false]]]"
    );
    assert_eq!(values(x.narrow(1, 0, 0)?.to_string()), "[]");
    assert_eq!(
        values(Tensor::full(&[], i64::MAX, DType::I64, x.device())?.to_string()),
        i64::MAX.to_string()
    );
    Ok(())
}

#[test]
fn long_rows_wrap_and_large_tensors_show_their_ends() -> Result<()> {
    let device = cpu().open()?;
    let row = values(Tensor::arange(1000, &device)?.to_string());
    assert!(row.lines().all(|line| line.len() <= 80) && row.split(',').count() == 1000, "{row}");
    let wide = Tensor::arange(2000, &device)?.reshape(&[2, 1000])?;
    let text =
        "[[   0,    1,    2, ...,  997,  998,  999],\n [1000, 1001, 1002, ..., 1997, 1998, 1999]]";
    assert_eq!(values(wide.to_string()), text);
    let tall = values(wide.t()?.to_string());
    assert!(tall.contains("\n [   2, 1002],\n ...,\n [ 997, 1997],\n"), "{tall}");
    Ok(())
}

#[test]
fn a_read_that_fails_shows_its_error() -> Result<()> {
    let x = Tensor::arange(3, &cpu().open()?)?;
    let text = x.index_select(0, &(&x + 1)?)?.to_string();
    assert!(text.starts_with("<index_select at "), "{text}");
    Ok(())
}

#[test]
fn a_precision_prints_as_it_parses() {
    for name in ["f32", "tf32", "bf16"] {
        assert_eq!(name.parse::<gpu_tensor::Precision>().unwrap().to_string(), name);
    }
}
