//! The paths that each architecture takes: on the stand-in driver, and on a GPU that acts as one.

use std::ffi::c_void;
use std::path::Path;
use std::process::Command;

use cuda_sys::stand_in::{StandIn, install, run_on_cards};
use gpu_tensor::fused::{ConvOptions, conv};
use gpu_tensor::{CustomKernel, DeviceKind, LaunchConfig, NarrowConv, Precision};

use super::*;

const CARDS: &[u32] = &[60, 61, 75, 86, 89, 120];

/// Libraries that suit every card, but for this cuDNN, which has dropped those before sm_75.
fn libraries(root: &Path, _: &mut Command) {
    install(&root.join("first"), (12, 9), (9, 14));
}

/// The stand-in then launches kernels, which compute nothing.
fn define_kernels(driver: &StandIn) {
    extern "C" fn idle(_: *const *const c_void) {}
    let narrow = ["narrow_conv", "narrow_conv_weight", "narrow_conv_fold"];
    let others = ["move_down", "map", "reduce", "unfold", "fold", "few_results", "short_sums"];
    narrow.iter().chain(&others).for_each(|name| driver.define_kernel(name, idle));
}

fn ones(shape: &[usize], dtype: DType, device: &Device) -> Result<Tensor> {
    Tensor::ones(shape, dtype, device)?.detach()
}

/// How many launches one product of this type takes.
fn launches_of_a_product(dtype: DType, device: &Device) -> Result<u64> {
    let matrix = ones(&[256, 256], dtype, device)?;
    let before = device.activity().launches;
    matrix.matmul(&matrix)?;
    Ok(device.activity().launches - before)
}

/// Too large to be unfolded by choice, so it goes to cuDNN if that is in use.
fn launches_of_a_convolution(dtype: DType, device: &Device) -> Result<u64> {
    let (images, weight) =
        (ones(&[1, 4, 324, 324], dtype, device)?, ones(&[4, 4, 5, 5], dtype, device)?);
    let before = device.activity().launches;
    conv::<2>(&images, &weight, None, ConvOptions::new())?;
    Ok(device.activity().launches - before)
}

#[test]
fn every_card_opens_and_multiplies_bf16_and_tf32_as_it_can() {
    run_on_cards(CARDS, libraries, |driver, arch| {
        define_kernels(driver);
        let device = Device::auto().precision(Precision::Tf32).open().unwrap();
        assert_eq!(device.kind(), DeviceKind::Cuda(0), "{:?}", device.why_no_gpu());
        // The stand-in library fails if it is asked for arithmetic that the card lacks.
        assert_eq!(launches_of_a_product(DType::F32, &device).unwrap(), 1);
        // Two factors are widened and multiplied, and the result is rounded.
        let launches = if arch < 80 { 4 } else { 1 };
        assert_eq!(launches_of_a_product(DType::Bf16, &device).unwrap(), launches);
    });
}

#[test]
fn cudnn_is_asked_only_for_what_it_can_do_on_the_card() {
    run_on_cards(CARDS, libraries, |driver, arch| {
        define_kernels(driver);
        let device = Device::cuda(0).open().unwrap();
        for (dtype, is_asked) in [(DType::F32, arch >= 75), (DType::Bf16, arch >= 80)] {
            match launches_of_a_convolution(dtype, &device) {
                Ok(launches) => assert!(!is_asked && launches > 1),
                Err(error) => assert!(is_asked && error.to_string().contains("cudnn"), "{error}"),
            }
        }
    });
}

/// A product of several tiles, the largest narrow convolution and a plain one, with gradients.
fn peak_of_a_step(device: DeviceBuilder) -> Result<usize> {
    let device = device.cudnn(false).narrow_conv(NarrowConv::Always).open()?;
    let tracked = |shape: &[usize]| ones(shape, DType::F32, &device)?.with_grad();
    let outputs = [
        fused::linear(
            &tracked(&[1100, 1200])?,
            &tracked(&[1300, 1200])?,
            Some(&tracked(&[1300])?),
        )?,
        conv::<1>(&tracked(&[2, 128, 500])?, &tracked(&[128, 128, 7])?, None, ConvOptions::new())?,
        conv::<2>(&tracked(&[4, 8, 20, 20])?, &tracked(&[16, 8, 3, 3])?, None, ConvOptions::new())?,
    ];
    outputs.iter().try_for_each(|output| output.sum(..)?.backward()?.realize())?;
    Ok(device.memory().peak_live)
}

#[test]
fn every_card_has_the_peak_of_the_dry_run_in_every_precision() {
    run_on_cards(CARDS, libraries, |driver, _| {
        define_kernels(driver);
        for precision in [Precision::F32, Precision::Tf32, Precision::Bf16] {
            let [card, dry_run] = [Device::cuda(0), Device::dry_run()]
                .map(|device| peak_of_a_step(device.precision(precision)).unwrap());
            assert_eq!(card, dry_run, "{precision}");
        }
    });
}

#[test]
fn auto_takes_the_cpu_and_says_what_to_install_if_no_library_supports_the_card() {
    let only_13 = |root: &Path, _: &mut Command| install(&root.join("first"), (13, 0), (9, 14));
    run_on_cards(&[61], only_13, |_, _| {
        let reason = Device::auto().open().unwrap().why_no_gpu().unwrap().to_string();
        assert!(reason.contains("pip install --upgrade nvidia-cuda-nvrtc-cu12"), "{reason}");
    });
}

#[test]
fn a_card_with_no_virtual_memory_is_refused_and_auto_takes_the_cpu() {
    let prepare = |root: &Path, child: &mut Command| {
        libraries(root, child.env("STAND_IN_VIRTUAL_MEMORY", "0"));
    };
    run_on_cards(&[86], prepare, |_, _| {
        let refusal = Device::cuda(0).open().unwrap_err().to_string();
        assert!(refusal.contains("no virtual memory management: install"), "{refusal}");
        assert_eq!(Device::auto().open().unwrap().why_no_gpu().unwrap().to_string(), refusal);
    });
}

/// The `KERNEL_ARCH` that a kernel sees, when it asks for this much shared memory.
fn arch_in_kernels(shared_bytes: u32, device: &Device) -> Result<i32> {
    let kernel = "typedef i32* Address; KERNEL(tell, Address, 1) { *arguments = KERNEL_ARCH; }";
    let source = [gpu_kernels::PRELUDE, kernel].concat();
    let tell = CustomKernel::new("tell").output(DType::I32, &[1]).cuda(move |call| {
        let config = LaunchConfig { grid: [1; 3], block: [1; 3], shared_bytes };
        let output = call.output(0)?;
        // SAFETY: that is the kernel's one parameter, and it writes one element there.
        unsafe { call.launch(&source, "tell", config, &[output.into()]) }
    });
    let [arch] = tell.run(&[&floats(&[0.0], device)])?;
    arch.item()
}

/// It repeats itself in a child process that has the variable set, unless this one has.
#[test]
#[ignore = "needs a GPU from Turing on, and cuDNN 9.11 or later"]
fn a_gpu_takes_the_paths_and_limits_of_the_card_that_it_acts_as() -> Result<()> {
    const VARIABLE: &str = "CUDA_SYS_ACT_AS";
    let wish = std::env::var(VARIABLE).ok();
    let arch = match &wish {
        Some(name) => name["sm_".len()..].parse().unwrap(),
        None => cuda_sys::Context::new(0)?.arch(),
    };
    let device = Device::cuda(0).open()?;
    assert_eq!(arch_in_kernels(0, &device)?, 10 * arch as i32);
    assert_eq!(arch_in_kernels(49 << 10, &device).is_ok(), arch >= 70);
    assert_eq!(launches_of_a_product(DType::Bf16, &device)? == 1, arch >= 80);
    assert_eq!(launches_of_a_convolution(DType::F32, &device)? == 1, arch >= 75);
    device.synchronize()?;

    if wish.is_none() {
        let mut child = Command::new(std::env::current_exe().unwrap());
        child.args([std::thread::current().name().unwrap(), "--exact", "--ignored"]);
        let output = child.env(VARIABLE, "sm_60").output().unwrap();
        let text = String::from_utf8_lossy(&output.stdout);
        assert!(output.status.success() && text.contains(" 1 passed;"), "{text}");
    }
    Ok(())
}
