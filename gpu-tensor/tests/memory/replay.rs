//! Launches that repeat go as CUDA graphs, and nothing else changes.

use super::*;

/// The bits of each loss of a recurrence with sampled inputs and dropout, and the launches replayed.
fn train(device: Device) -> Result<(Vec<Vec<u8>>, u64)> {
    let (w, table) = (weight(32, &device)?, randn(&[32, 32], &device));
    let losses = (0..8).map(|step| {
        let mut state = Tensor::zeros(&[16, 32], DType::F32, &device)?;
        for _ in 0..60 {
            let tokens = state.detach()?.softmax(1)?.multinomial(1)?.squeeze(1)?;
            let keep = Tensor::rand(&[16, 32], DType::F32, &device)?.lt(0.9)?;
            state = recur(&((state * keep)? + table.index_select(0, &tokens))?, &w)?;
        }
        let loss = state.square()?.mean(..)?;
        let gradient = loss.backward()?.remove(&w).unwrap();
        w.assign((w.tensor() - gradient * (0.1 / f64::from(step + 1)))?)?;
        loss.to_bytes()
    });
    Ok((losses.collect::<Result<_>>()?, device.activity().replayed_launches))
}

#[test]
#[ignore = "needs a GPU"]
fn on_a_gpu_replay_gives_the_same_bits_at_any_budget_and_on_any_thread() -> Result<()> {
    let (expected, replayed) = train(Device::cuda(0).replay(false).open()?)?;
    assert_eq!(replayed, 0);
    let runs = std::thread::scope(|scope| {
        let rooms = [64 * MIB, 64 * MIB, 256 * KIB, 192 * KIB];
        rooms
            .map(|room| scope.spawn(move || train(with_room(Device::cuda(0), room))))
            .map(|run| run.join().unwrap())
    });
    assert!(runs[0].clone()?.1 > 1000);
    for run in runs {
        assert_eq!(run?.0, expected);
    }
    Ok(())
}
