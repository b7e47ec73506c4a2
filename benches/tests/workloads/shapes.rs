//! Sizes are arguments of kernels, so ever new shapes compile only a few.

use std::ffi::c_void;

use cuda_sys::stand_in::{install, run_on_cards};
use gpu_nn::{Adam, Embedding, Linear, Lstm, Module, cross_entropy};
use gpu_tensor::{Device, Result, Tensor};

fn assert_a_handful_of_kernels() -> Result<()> {
    let device = Device::cuda(0).open()?;
    let (embedding, lstm) = (Embedding::new(100, 32, &device)?, Lstm::new(32, 128, &device)?);
    let head = Linear::new(128, 100, &device)?;
    let parameters = [embedding.parameters(), lstm.parameters(), head.parameters()].concat();
    let mut adam = Adam::new(parameters, 1e-3)?;
    let loaded = (0..200).map(|step| {
        let (length, batch) = (20 + step * 37 % 200, 8 + (step * 91 + 24) % 200);
        let tokens = Tensor::randint(0..100, &[length + 1, batch], &device)?.detach()?;
        let (input, targets) = (tokens.narrow(0, 0, length)?, tokens.narrow(0, 1, length)?);
        let logits = head.forward(&lstm.forward(&embedding.forward(&input)?, None)?.0)?;
        adam.step(cross_entropy(&logits.flatten(0, 1)?, &targets.flatten(0, 1)?)?.backward()?)?;
        Ok(device.activity().kernels_loaded)
    });
    let loaded = loaded.collect::<Result<Vec<_>>>()?;
    println!("kernels after 1, 100 and 200 steps: {:?}", [loaded[0], loaded[99], loaded[199]]);
    assert!(loaded[199] - loaded[0] <= 20 && loaded[199] - loaded[99] <= 2, "{loaded:?}");
    device.synchronize()
}

#[test]
#[ignore = "needs a GPU"]
fn on_a_gpu_two_hundred_different_shapes_compile_a_handful_of_kernels() -> Result<()> {
    assert_a_handful_of_kernels()
}

#[test]
fn on_a_stand_in_for_pascal_they_compile_as_few() {
    extern "C" fn idle(_: *const *const c_void) {}
    let kernels = "move_down map reduce join gather cross_entropy few_results short_sums \
        make_keys sort_rows count_digits sum_counts move_tiles sum_chunks sum_runs";
    run_on_cards(
        &[60],
        |root, _| install(&root.join("first"), (12, 9), (9, 10)),
        |driver, _| {
            kernels.split(' ').for_each(|name| driver.define_kernel(name, idle));
            assert_a_handful_of_kernels().unwrap();
        },
    );
}
