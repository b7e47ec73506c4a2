//! What a backward pass computes, keeps and refuses.

use gpu_tensor::{Backward, Error, Gradients, no_grad};

use super::*;

#[test]
fn only_what_is_wanted_is_computed() -> Result<()> {
    let device = cpu();
    let (first, last, x) = (weight(8, &device)?, weight(8, &device)?, randn(&[4, 8], &device));
    let launches = |wanted: &[&Parameter]| {
        let loss = recur(&recur(&x, &first)?, &last)?.sum(..)?;
        let before = device.activity().launches;
        assert_eq!(Backward::of(&loss).wanting(wanted.iter().copied()).run()?.len(), wanted.len());
        Ok::<_, Error>(device.activity().launches - before)
    };
    assert!(launches(&[&last])? + 2 <= launches(&[&first, &last])?);
    Ok(())
}

#[test]
fn seeds_several_outputs_and_tensors_on_the_way() -> Result<()> {
    let device = cpu();
    let x = floats(&[1.0, 2.0], &device).with_grad()?;
    let doubled = (&x * 2.0)?;
    let (squares, total) = (doubled.square()?, doubled.sum(..)?);
    let pass = Backward::seeded(&squares, floats(&[1.0, 10.0], &device)).and(&total, None);
    let gradients = pass.wanting([&x, &doubled]).run()?;
    assert_eq!(values(gradients.get(&doubled).unwrap()), [5.0, 81.0]);
    assert_eq!(values(gradients.get(&x).unwrap()), [10.0, 162.0]);
    Ok(())
}

#[test]
fn a_released_graph_cannot_be_walked_again_but_a_kept_one_can() -> Result<()> {
    let x = floats(&[3.0], &cpu()).with_grad()?;
    let loss = x.square()?;
    assert_eq!(values(Backward::of(&loss).keep_graph(true).run()?.get(&x).unwrap()), [6.0]);
    assert_eq!(values(loss.backward()?.get(&x).unwrap()), [6.0]);
    assert!(matches!(loss.backward(), Err(Error::GraphReleased { op: "square", .. })));
    Ok(())
}

#[test]
fn mistakes_are_errors_and_never_a_missing_gradient() -> Result<()> {
    let device = cpu();
    let (plain, marked) = (floats(&[1.0, 2.0], &device), floats(&[1.0, 2.0], &device).with_grad()?);
    let message = |result: Result<Gradients>| result.unwrap_err().to_string();
    assert!(message(plain.sum(..)?.backward()).contains("nothing that needs a gradient"));
    assert!(message(marked.exp()?.backward()).contains("needs a seed"));
    assert!(
        message(Backward::seeded(&marked.exp()?, floats(&[1.0], &device)).run())
            .contains("does not match")
    );
    assert!(message(Backward::of(&marked.sum(..)?).wanting([&plain]).run()).contains("with_grad"));
    Ok(())
}

#[test]
fn no_grad_nests_and_holds_for_one_thread() -> Result<()> {
    let x = floats(&[1.0], &cpu()).with_grad()?;
    let tracked = || x.exp().unwrap().requires_grad() || x.contiguous().unwrap().requires_grad();
    no_grad(|| {
        assert!(!no_grad(tracked) && !tracked());
        assert!(std::thread::scope(|scope| scope.spawn(tracked).join().unwrap()));
    });
    assert!(tracked());
    Ok(())
}

#[test]
fn gradients_flow_back_across_a_move_between_devices() -> Result<()> {
    let (home, away) = (cpu(), cpu());
    let w = Parameter::new(floats(&[1.0, 2.0], &home))?;
    let gradients = w.tensor().to_device(&away)?.square()?.sum(..)?.backward()?;
    let gradient = gradients.get(&w).unwrap();
    assert_eq!((gradient.device(), values(gradient)), (&home, vec![2.0, 4.0]));
    Ok(())
}

#[test]
fn gradients_add_scale_split_and_have_a_norm() -> Result<()> {
    let device = cpu();
    let [a, b] = [3.0, 4.0].map(|start| Parameter::new(floats(&[start], &device)).unwrap());
    let mut gradients = (a.tensor() * b.tensor())?.backward()?;
    assert_eq!(gradients.norm()?.item::<f32>()?, 5.0);
    gradients.add(a.tensor().square()?.backward()?)?;
    gradients.scale(0.5)?;
    let share = gradients.split_off([&b]);
    assert_eq!(
        [values(gradients.get(&a).unwrap()), values(share.get(&b).unwrap())],
        [[5.0], [1.5]]
    );
    assert_eq!(gradients.iter().map(|(parameter, _)| parameter).collect::<Vec<_>>(), [&a]);
    assert!(gradients.insert(&b, floats(&[1.0, 2.0], &device)).is_err());
    Ok(())
}

#[test]
fn a_gradient_that_is_zero_everywhere_is_returned_but_not_computed() -> Result<()> {
    let device = cpu();
    let w = weight(8, &device)?;
    let loss = recur(&randn(&[4, 8], &device), &w)?.sign()?.sum(..)?;
    let before = device.activity().launches;
    let gradients = loss.backward()?;
    assert_eq!(device.activity().launches, before);
    assert_eq!(values(gradients.get(&w).unwrap()), [0.0; 64]);
    Ok(())
}

#[test]
fn a_bad_index_inside_a_gradient_rule_is_reported() -> Result<()> {
    let device = cpu();
    let x = floats(&[1.0, 2.0], &device).with_grad()?;
    let y = gpu_tensor::Op::new("pick", &[&x])?.finish(floats(&[0.0], &device), move |flow| {
        flow.add(0, Tensor::full(&[], 7, DType::I64, &device)?.one_hot(2, DType::F32)?)
    })?;
    assert!(matches!(y.backward()?.get(&x).unwrap().to_vec::<f32>(), Err(Error::BadData { .. })));
    Ok(())
}

/// The gradients of a weight and a bias that every step uses, and the launches that they took.
/// Those of marked inputs take their terms one by one.
fn shared_gradients(device: &Device, marked: bool) -> Result<(Vec<f32>, u64)> {
    let leaves =
        [weight(8, device)?, Parameter::new(randn(&[8], device))?].map(|leaf| leaf.tensor());
    let [w, b] = leaves.map(|leaf| if marked { leaf.with_grad().unwrap() } else { leaf });
    let mut total = floats(&[0.0], device);
    for step in 0..403 {
        let x = randn(&[2 + step % 3, 8], device);
        let layer = || fused::linear(&x, &w, (step % 5 > 0).then_some(&b));
        let y = if step % 50 == 7 { gpu_tensor::full_precision(layer) } else { layer() }?;
        // The pass meets the first step last, with no gradient for it.
        total = (total + if step == 0 { y.sign() } else { y.tanh() }?.sum(..))?;
    }
    let before = device.activity().launches;
    let gradients = total.backward()?;
    let both = [&w, &b].map(|leaf| values(gradients.get(leaf).unwrap()));
    Ok((both.concat(), device.activity().launches - before))
}

#[test]
fn a_weight_used_at_every_step_gets_the_sum_of_its_uses_from_fewer_launches() -> Result<()> {
    let (batched, plain) = (shared_gradients(&cpu(), false)?.0, shared_gradients(&cpu(), true)?.0);
    let largest = plain.iter().fold(0.0, |largest, value| value.abs().max(largest));
    assert!(batched.iter().zip(&plain).all(|(a, b)| (a - b).abs() < 1e-5 * largest));

    let launches = |marked| shared_gradients(&Device::dry_run().open()?, marked).map(|run| run.1);
    assert!(3 * launches(false)? < 2 * launches(true)?);
    Ok(())
}

#[test]
fn the_two_biases_of_a_cell_share_the_sums_of_their_gradient() -> Result<()> {
    let device = cpu();
    let leaf = |shape: &[usize]| Parameter::new(randn(shape, &device)).map(|leaf| leaf.tensor());
    let biases = [leaf(&[8])?, leaf(&[8])?];
    let (weight_ih, weight_hh) = (leaf(&[8, 2])?, leaf(&[8, 2])?);
    let weights = fused::LstmWeights { weight_ih, weight_hh, biases: Some(biases.clone()) };
    let x = randn(&[3, 2], &device).detach()?;
    let run = |wanted: &[Tensor]| -> Result<_> {
        let mut state = (x.clone(), x.clone());
        // Twenty-four batches of four steps.
        for _ in 0..96 {
            state = fused::lstm_span(&x, (&state.0, &state.1), &weights, None, false)?;
        }
        let (loss, before) = (state.0.sum(..)?, device.activity().launches);
        let gradients = Backward::of(&loss).wanting(wanted).run()?;
        let launches = device.activity().launches - before;
        let each: Vec<_> = wanted.iter().map(|bias| values(gradients.get(bias).unwrap())).collect();
        Ok((each, launches))
    };
    let ((alone, for_one), (both, for_two)) = (run(&biases[..1])?, run(&biases)?);
    assert_eq!(both, [alone[0].clone(), alone[0].clone()]);
    assert!(for_two - for_one < 24, "{for_one} launches for one, and {for_two} for two");
    Ok(())
}

#[test]
fn biases_of_a_cell_whose_terms_differ_do_not_share_a_sum() -> Result<()> {
    let gradients = |marked: bool| -> Result<Vec<f32>> {
        let device = cpu();
        let leaf = |shape: &[usize]| {
            let leaf = Parameter::new(randn(shape, &device))?.tensor();
            if marked { leaf.with_grad() } else { Ok(leaf) }
        };
        let biases = [leaf(&[8])?, leaf(&[8])?];
        let (weight_ih, weight_hh) = (leaf(&[8, 2])?, leaf(&[8, 2])?);
        let weights = fused::LstmWeights { weight_ih, weight_hh, biases: Some(biases.clone()) };
        let x = randn(&[3, 2], &device).detach()?;
        let (mut state, mut total) = ((x.clone(), x.clone()), floats(&[0.0], &device));
        for _ in 0..96 {
            state = fused::lstm_span(&x, (&state.0, &state.1), &weights, None, false)?;
            let head = fused::linear(&state.0, &weights.weight_ih, Some(&biases[1]))?;
            total = (total + head.tanh()?.sum(..))?;
        }
        let gradients = total.backward()?;
        Ok(biases.iter().flat_map(|bias| values(gradients.get(bias).unwrap())).collect())
    };
    let (batched, plain) = (gradients(false)?, gradients(true)?);
    let largest = plain.iter().fold(0.0, |largest, value| value.abs().max(largest));
    assert!(batched.iter().zip(&plain).all(|(a, b)| (a - b).abs() < 1e-5 * largest));
    Ok(())
}
