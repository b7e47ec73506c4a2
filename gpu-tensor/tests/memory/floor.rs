//! What can be evicted does not depend on what has a gradient, and what cannot be stays small.

use gpu_tensor::no_grad;

use super::*;

const SHAPE: [usize; 2] = [16384, 256];
const TENSOR_BYTES: usize = 16 * MIB;

fn within(tensors: usize) -> Device {
    with_room(Device::dry_run(), tensors * TENSOR_BYTES)
}

fn differentiate(output: Tensor) -> Result<()> {
    let loss = output.square()?.mean(..)?;
    drop(output);
    loss.backward()?.realize()
}

#[test]
fn the_indices_of_a_sort_are_evicted() -> Result<()> {
    for layers in [16, 64] {
        let device = within(12);
        let w = weight(256, &device)?;
        differentiate((0..layers).try_fold(randn(&SHAPE, &device), |h, _| {
            fused::linear(&h, &w.tensor(), None)?.sort(1, false)?.0.tanh()? + h
        })?)?;
    }
    Ok(())
}

#[test]
fn a_frozen_tower_is_evicted_as_a_trained_one_is() -> Result<()> {
    for frozen in [false, true] {
        let device = within(10);
        let (tower, adapter) = (weight(256, &device)?, weight(256, &device)?);
        tower.set_frozen(frozen);
        let mut features = randn(&SHAPE, &device);
        let h = (0..64).try_fold(features.clone(), |h, _| {
            features = recur(&features, &tower)?;
            fused::linear(&features, &adapter.tensor(), None)? + h
        })?;
        drop(features);
        differentiate(h)?;
    }
    Ok(())
}

#[test]
fn noise_that_was_detached_is_evicted_once_only_the_graph_holds_it() -> Result<()> {
    let device = within(10);
    let w = weight(256, &device)?;
    let noisy = |h, _| recur(&h, &w)? * randn(&SHAPE, &device);
    differentiate((0..32).try_fold(randn(&SHAPE, &device), noisy)?)
}

#[test]
fn data_that_is_detached_and_held_keeps_its_bytes() -> Result<()> {
    let device = within(10);
    let w = weight(256, &device)?;
    let open_graph = recur(&randn(&[1, 256], &device), &w)?;
    let hold = |_| Tensor::randn(&SHAPE, DType::F32, &device)?.detach();
    assert!((0..10).map(hold).collect::<Result<Vec<_>>>().unwrap_err().is_out_of_memory());
    differentiate(open_graph)
}

#[test]
fn endless_loops_stay_flat_beside_a_graph_that_is_never_differentiated() -> Result<()> {
    let device = with_room(Device::dry_run(), MIB);
    let w = weight(64, &device)?;
    let _forgotten = recur(&randn(&[1, 64], &device), &w)?;
    let upload = || Tensor::from_slice(&[0f32; 32 * 64], &[32, 64], &device);
    let untracked = |state: &Tensor| no_grad(|| recur(&(state + upload())?, &w));
    let detached = |state: &Tensor| recur(&(state.detach()? + upload())?, &w);
    for next in [&untracked as &dyn Fn(&Tensor) -> Result<Tensor>, &detached] {
        let mut state = randn(&[8, 32, 64], &device);
        for _ in 0..5000 {
            state = next(&state)?;
            assert!(device.activity().recipes < 2000);
        }
    }
    Ok(())
}

#[test]
fn with_no_graph_a_budget_keeps_nothing_alive() -> Result<()> {
    let device = within(10);
    let w = weight(256, &device)?;
    let baseline = live(&device);
    let wide = no_grad(|| randn(&[64, 256], &device).repeat(&[4, 1])?.matmul(&w.tensor()))?;
    assert_eq!((live(&device), device.activity().recipes), (baseline + 4 * wide.len(), 0));
    Ok(())
}

fn residual_step(device: &Device) -> Result<()> {
    let w = weight(256, device)?;
    differentiate((0..16).try_fold(randn(&SHAPE, device), |x, _| recur(&x.tanh()?, &w)? + x)?)
}

#[test]
fn a_budget_that_is_lifted_leaves_the_usual_peak() -> Result<()> {
    let (lifted, free) = (within(10), Device::dry_run().open()?);
    residual_step(&lifted)?;
    lifted.set_budget(None)?;
    [&lifted, &free].into_iter().try_for_each(residual_step)?;
    assert_eq!(peak(&lifted), peak(&free));
    Ok(())
}

#[test]
fn a_budget_that_is_refused_leaves_the_usual_peak() -> Result<()> {
    let [refused, free] = [(); 2].map(|()| Device::dry_run().open().unwrap());
    let held = randn(&SHAPE, &refused);
    assert!(refused.set_budget(Some(ByteSize(17 * MIB))).is_err());
    drop(held);
    [&refused, &free].into_iter().try_for_each(residual_step)?;
    assert_eq!(peak(&refused), peak(&free));
    Ok(())
}

#[test]
fn untracked_work_on_uploads_beside_an_open_graph_fits_its_usual_peak() -> Result<()> {
    type Work = fn(&dyn Fn() -> Result<Tensor>, &Tensor) -> Result<Tensor>;
    let works: [(usize, Work); 3] = [
        (1, |upload, w| {
            Tensor::cat(&(0..8).map(|_| upload()).collect::<Result<Vec<_>>>()?, 0)?.matmul(w)
        }),
        (1, |upload, w| {
            let wide = upload()?.matmul(w)?;
            wide.matmul(&w.t()?.matmul(w)?)
        }),
        (40, |upload, w| upload()?.matmul(w)?.detach()),
    ];
    for (repeats, work) in works {
        let run = |device: Device| {
            let (w, wide) = (weight(64, &device)?, randn(&[64, 128], &device));
            let _open_graph = recur(&randn(&[1, 64], &device), &w)?;
            let upload = || Tensor::from_slice(&[0f32; 1024 * 64], &[1024, 64], &device);
            (0..repeats).map(|_| work(&upload, &wide)).collect::<Result<Vec<_>>>()?;
            Ok::<_, gpu_tensor::Error>(peak(&device))
        };
        let usual = run(Device::dry_run().open()?)?;
        run(with_room(Device::dry_run(), usual))?;
        assert!(run(within(100))? < usual + 3 * MIB);
    }
    Ok(())
}

#[test]
fn what_a_second_graph_has_saved_is_evicted_after_the_first_is_differentiated() -> Result<()> {
    let device = within(10);
    let (trunk, probe) = (weight(256, &device)?, weight(256, &device)?);
    let mut probes = Tensor::zeros(&[], DType::F32, &device)?;
    differentiate((0..32).try_fold(randn(&SHAPE, &device), |x, _| {
        let x = recur(&x, &trunk)?;
        probes = (&probes + recur(&x.detach()?, &probe)?.mean(..))?;
        Ok::<_, gpu_tensor::Error>(x)
    })?)?;
    probes.backward()?.realize()
}

#[test]
fn a_list_of_outputs_that_outlives_the_update_is_evicted_and_keeps_its_values() -> Result<()> {
    let run = |device: &Device| {
        let (cell, head) = (weight(16, device)?, weight(16, device)?);
        let (mut h, mut outputs) = (randn(&[1024, 16], device), Vec::new());
        let loss = (0..48).try_fold(Tensor::zeros(&[], DType::F32, device)?, |loss, _| {
            h = recur(&h, &cell)?;
            outputs.push(fused::linear(&h, &head.tensor(), None)?);
            loss + outputs[outputs.len() - 1].mean(..)?
        })?;
        for (weight, gradient) in loss.backward()?.iter() {
            weight.assign((weight.tensor() - gradient)?)?;
        }
        outputs.iter().map(Tensor::to_bytes).collect::<Result<Vec<_>>>()
    };
    let expected = run(&cpu())?;
    for tensors in [12, 16, 24, 40, 60, 80] {
        let device = with_room(Device::cpu(), tensors * 64 * KIB);
        assert!(run(&device)? == expected, "{tensors}");
        assert_eq!((live(&device), device.activity().recipes), (0, 0));
    }
    Ok(())
}

#[test]
fn a_state_carried_from_a_list_of_outputs_brings_no_history_along() -> Result<()> {
    let carries: [fn(&Tensor) -> Result<Tensor>; 2] =
        [Tensor::detach, |h| no_grad(|| (h * 0.5)? * 0.5)];
    for carry in carries {
        let device = within(20);
        let (cell, mut state) = (weight(256, &device)?, randn(&SHAPE, &device));
        for _ in 0..20 {
            let mut states = vec![state];
            for _ in 0..10 {
                states.push(recur(&recur(&states[states.len() - 1], &cell)?, &cell)?);
            }
            let loss = (&states[1] + &states[10])?.mean(..)?;
            cell.assign((cell.tensor() - loss.backward()?.get(&cell).unwrap())?)?;
            state = carry(&states[5])?;
            assert!(device.activity().recipes < 200);
        }
    }
    Ok(())
}
