//! Summing gradients over batches, in place.

use gpu_tensor::{Backward, Gradients, Purpose};

use super::*;

#[test]
fn batches_sum_into_one_set_of_gradients() -> Result<()> {
    let device = cpu();
    let weights = (0..8).map(|_| weight(128, &device)).collect::<Result<Vec<_>>>()?;
    let (set, batches) = (live(&device), [(); 3].map(|()| randn(&[2, 128], &device)));
    let loss = |x: &Tensor| weights.iter().try_fold(x.clone(), |x, w| recur(&x, w))?.sum(..);
    device.reset_peak();
    let sums = batches.iter().try_fold(Gradients::new(), |sums, x| loss(x)?.backward_onto(sums))?;
    assert_eq!(device.memory().live_for(Purpose::Gradients), set);
    assert!(peak(&device) < 2 * set + 32 * KIB, "{}", peak(&device));

    let joint = loss(&Tensor::cat(&batches, 0)?)?.backward()?;
    for weight in &weights {
        let error = (sums.get(weight).unwrap() - joint.get(weight).unwrap())?.abs()?.max(..)?;
        assert!(error.item::<f32>()? < 1e-4);
    }
    Ok(())
}

#[test]
fn every_kind_of_earlier_gradient_is_added_once_and_a_clone_keeps_its_values() -> Result<()> {
    let device = cpu();
    let (used, unused) =
        (Parameter::new(floats(&[1.0], &device))?, Parameter::new(floats(&[1.0], &device))?);
    let input = floats(&[2.0], &device).with_grad()?;
    let on_the_way = (&input * used.tensor())?;
    let pass = |loss: Tensor| {
        Backward::of(&loss)
            .wanting([&used, &unused])
            .wanting([&input, &on_the_way])
            .keep_graph(true)
    };
    let first = pass((&on_the_way * 3.0 + &unused.tensor())?).run()?;
    let sums = pass((&on_the_way * 5.0)?).onto(first.clone()).run()?;
    let all = |of: &Gradients| {
        [of.get(&used), of.get(&unused), of.get(&input), of.get(&on_the_way)]
            .map(|it| values(it.unwrap())[0])
    };
    assert_eq!([all(&first), all(&sums)], [[6.0, 1.0, 3.0, 3.0], [16.0, 1.0, 8.0, 8.0]]);
    Ok(())
}
