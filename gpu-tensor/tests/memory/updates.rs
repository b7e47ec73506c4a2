//! Writing parameters in place never changes the value of a tensor made before.

use gpu_tensor::{Error, Formula, Update};

use super::*;

#[test]
fn held_views_and_lazy_tensors_keep_their_values() -> Result<()> {
    let device = cpu();
    let w = Parameter::new(floats(&[1.0, 2.0], &device))?;
    let view = w.tensor().narrow(0, 1, 1)?;
    w.assign((w.tensor() + 10.0)?)?;
    let (lazy, large) = ((w.tensor() * 2.0)?, (w.tensor().expand(&[500, 2])? + 1.0)?);
    w.assign((w.tensor() + 10.0)?)?;
    assert_eq!(
        [values(&view), values(&lazy), values(&w.tensor())],
        [vec![2.0], vec![22.0, 24.0], vec![21.0, 22.0]]
    );
    assert_eq!(values(&large), [12.0, 13.0].repeat(500));
    Ok(())
}

#[test]
fn an_update_that_nothing_else_reads_allocates_nothing() -> Result<()> {
    let device = cpu();
    let (w, velocity) = (weight(32, &device)?, Parameter::buffer(randn(&[32, 32], &device))?);
    let gradient = randn(&[32, 32], &device);
    device.set_budget(Some(ByteSize(live(&device))))?;
    let momentum = Formula::new(|f| {
        let ([w, velocity, gradient], [rate]) = (f.inputs(), f.scalars());
        let velocity = 0.5 * velocity + gradient;
        vec![w - rate * velocity, velocity]
    });
    let expected = values(&w.tensor())[0]
        - 0.25 * (0.5 * values(&velocity.tensor())[0] + values(&gradient)[0]);
    let mut update = Update::new();
    update.apply(&momentum, &[&w, &velocity], vec![gradient], &[0.25.into()])?;
    update.commit()?;
    assert_eq!(values(&w.tensor())[0], expected);
    Ok(())
}

#[test]
fn entries_read_the_values_from_before_the_update() -> Result<()> {
    let device = cpu();
    let [a, b] =
        [[1.0, 2.0], [3.0, 4.0]].map(|start| Parameter::new(floats(&start, &device)).unwrap());
    let mut update = Update::new();
    update.assign(&a, b.tensor())?;
    update.assign(&b, (a.tensor() * 10.0)?)?;
    update.commit()?;
    assert_eq!([values(&a.tensor()), values(&b.tensor())], [[3.0, 4.0], [10.0, 20.0]]);
    assert_eq!(live(&device), 512);
    Ok(())
}

#[test]
fn a_gradient_that_reads_other_elements_of_its_weight_is_right() -> Result<()> {
    let device = cpu();
    let w = weight(40, &device)?;
    let (before, transposed) = (values(&w.tensor()), values(&w.tensor().t()?));
    let gradient = (w.tensor() * w.tensor().t())?.sum(..)?.backward()?.remove(&w).unwrap();
    w.assign((w.tensor() - gradient)?)?;
    let expected: Vec<f32> =
        before.iter().zip(transposed).map(|(w, transposed)| w - 2.0 * transposed).collect();
    assert_eq!(values(&w.tensor()), expected);
    Ok(())
}

#[test]
fn an_update_that_does_not_fit_changes_nothing() -> Result<()> {
    let device = cpu();
    let (a, b) = (weight(32, &device)?, weight(32, &device)?);
    let (before, _held) = (values(&a.tensor()), b.tensor());
    device.set_budget(Some(ByteSize(live(&device))))?;
    let mut update = Update::new();
    update.assign(&a, a.tensor().zeros_like()?)?;
    update.assign(&b, a.tensor().zeros_like()?)?;
    assert!(update.commit().unwrap_err().is_out_of_memory());
    assert_eq!(values(&a.tensor()), before);
    Ok(())
}

#[test]
fn backward_through_a_changed_weight_names_it_at_every_budget() -> Result<()> {
    for room in [12 * KIB, MIB] {
        let device = with_room(Device::cpu(), room);
        let w = weight(16, &device)?;
        w.set_name("cell.weight");
        let loss =
            (0..20).try_fold(randn(&[16, 16], &device), |state, _| recur(&state, &w))?.sum(..)?;
        w.assign((w.tensor() * 0.5)?)?;
        let error = loss.backward().unwrap_err();
        assert!(
            matches!(&error, Error::ParameterChanged { parameter, .. } if parameter == "parameter cell.weight"),
            "{error}"
        );
    }
    Ok(())
}

#[test]
fn a_misshapen_or_repeated_write_is_refused() -> Result<()> {
    let device = cpu();
    let w = Parameter::new(floats(&[1.0, 2.0], &device))?;
    assert!(w.assign(floats(&[1.0, 2.0, 3.0], &device)).unwrap_err().to_string().contains("[2]"));
    assert!(
        w.assign(floats(&[1.0, 2.0], &cpu())).unwrap_err().to_string().contains("another device")
    );
    let mut update = Update::new();
    update.assign(&w, floats(&[5.0], &device))?;
    update.assign(&w.clone(), floats(&[6.0], &device))?;
    assert!(update.commit().unwrap_err().to_string().contains("written twice"));
    assert_eq!(values(&w.tensor()), [1.0, 2.0]);
    Ok(())
}

#[test]
fn a_pinned_value_keeps_its_address_and_bytes_when_its_parameter_is_written() -> Result<()> {
    let weight = Parameter::new(floats(&[1.0], &cpu()))?;
    let pinned = weight.tensor().pin()?;
    weight.assign((weight.tensor() * 2.0)?)?;
    assert_eq!(pinned.tensor().pin()?.address(), pinned.address());
    assert_eq!([pinned.tensor(), &weight.tensor()].map(values), [[1.0], [2.0]]);
    Ok(())
}
