//! Bytes return when their last owner drops.

use super::*;

#[test]
fn forwards_with_no_backward_leak_nothing() -> Result<()> {
    let device = cpu();
    let (w, x) = (weight(8, &device)?, randn(&[4, 8], &device));
    let baseline = live(&device);
    for _ in 0..10_000 {
        recur(&recur(&x, &w)?, &w)?.sum(..)?;
        assert_eq!((live(&device), device.activity().recipes), (baseline, 0));
    }
    Ok(())
}

/// Runs `test` on a stack too small for any recursion over a deep graph.
fn on_a_small_stack(test: impl FnOnce() -> Result<()> + Send + 'static) {
    std::thread::Builder::new().stack_size(256 * KIB).spawn(test).unwrap().join().unwrap().unwrap();
}

fn chain(x: &Tensor, ops: usize) -> Result<Tensor> {
    (0..ops).try_fold(x.clone(), |x, _| -x)
}

#[test]
fn a_million_ops_drop_and_differentiate_on_a_small_stack() {
    on_a_small_stack(|| {
        let device = cpu();
        let x = floats(&[3.0], &device).with_grad()?;
        let baseline = live(&device);
        drop(chain(&x, 1_000_000)?);
        assert_eq!((live(&device), device.activity().recipes), (baseline, 0));
        assert_eq!(values(chain(&x, 1_000_000)?.backward()?.get(&x).unwrap()), [1.0]);
        assert_eq!((live(&device), device.activity().recipes), (baseline, 0));
        Ok(())
    });
}

#[test]
fn a_million_ops_recompute_on_a_small_stack() {
    on_a_small_stack(|| {
        let device = cpu();
        let x = floats(&[3.0], &device).with_grad()?;
        let baseline = live(&device);
        let y = chain(&x, 1_000_001)?;
        y.realize()?;
        device.set_budget(Some(ByteSize(baseline)))?;
        device.set_budget(Some(ByteSize(MIB)))?;
        assert_eq!(values(&y), [-3.0]);
        assert!(device.activity().recomputed_ops > 1000);
        drop(y);
        assert_eq!((live(&device), device.activity().recipes), (baseline, 0));
        Ok(())
    });
}

#[test]
fn a_backward_pass_frees_activations_though_the_loss_is_kept() -> Result<()> {
    let device = cpu();
    let w = weight(64, &device)?;
    let baseline = live(&device);
    let loss = recur(&recur(&randn(&[256, 64], &device), &w)?, &w)?.sum(..)?;
    drop(loss.backward()?);
    assert_eq!((live(&device), device.activity().recipes), (baseline + 256, 0));
    Ok(())
}

#[test]
fn tensors_outlive_their_device_and_move_between_threads() -> Result<()> {
    let device = cpu();
    let w = weight(16, &device)?;
    let sums = std::thread::scope(|scope| {
        let work = || recur(&Tensor::ones(&[4, 16], DType::F32, &device)?, &w)?.sum(..);
        let threads =
            [(); 4].map(|()| scope.spawn(move || (0..200).try_fold(work()?, |_, _| work())));
        threads.map(|thread| thread.join().unwrap())
    });
    drop(device);
    let gradients = sums.map(|sum| values(sum.unwrap().backward().unwrap().get(&w).unwrap()));
    assert!(gradients.iter().all(|gradient| *gradient == gradients[0]));
    Ok(())
}

#[test]
fn the_report_names_the_line_and_the_purpose() -> Result<()> {
    let device = cpu();
    let (_w, line) = (Parameter::new(Tensor::zeros(&[256, 1024], DType::F32, &device)?)?, line!());
    let report = device.memory().to_string();
    assert!(report.starts_with("cpu: live 1.0"), "{report}");
    assert!(
        report.contains("parameters") && report.ends_with(&format!("leaks.rs:{line}")),
        "{report}"
    );
    Ok(())
}

#[test]
fn the_dry_run_reads_zeros_and_names_the_lines_that_read() -> Result<()> {
    let device = Device::dry_run().open()?;
    let (read, line) = (floats(&[1.0, 2.0], &device).to_vec::<f32>()?, line!());
    assert_eq!(read, [0.0, 0.0]);
    assert_eq!(
        device.reads().iter().map(|(site, count)| (site.line(), *count)).collect::<Vec<_>>(),
        [(line, 1)]
    );
    Ok(())
}
