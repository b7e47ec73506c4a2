//! Which libraries and limits each architecture gets, on the stand-in driver.

use std::ffi::c_void;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use cuda_sys::nvrtc::Compiler;
use cuda_sys::stand_in::{self, StandIn, install, run_on_cards};
use cuda_sys::{Context, Error, Module, Result, Stream, cublaslt, cudnn};

const CARDS: &[u32] = &[60, 61, 75, 86, 89, 120];

type Release = ((u32, u32), (u32, u32));
const OLD: Release = ((12, 4), (9, 1));
const NEW: Release = ((13, 0), (9, 14));

/// Installs these, to be found in this order.
fn installed(releases: &[Release]) -> impl Fn(&Path, &mut Command) {
    move |root, _| {
        for (home, &(cuda, cudnn)) in ["first", "second"].into_iter().zip(releases) {
            install(&root.join(home), cuda, cudnn);
        }
    }
}

/// The files of NVRTC, cuBLASLt and cuDNN.
fn libraries() -> [Result<PathBuf>; 3] {
    let card = Context::new(0).unwrap();
    [
        Compiler::load_for_card(&card).map(|(nvrtc, _)| nvrtc.path().into()),
        cublaslt::Handle::new(&card).map(|handle| handle.path().into()),
        cudnn::Handle::new(&Stream::new(&card).unwrap()).map(|handle| handle.path().into()),
    ]
}

/// Which of `first` and `second` each of them came from.
fn homes() -> [&'static str; 3] {
    libraries().map(|path| {
        if path.unwrap().iter().any(|part| part == "first") { "first" } else { "second" }
    })
}

#[test]
fn libraries_that_have_dropped_a_card_are_passed_over_for_a_later_copy() {
    run_on_cards(CARDS, installed(&[NEW, OLD]), |_, arch| {
        assert_eq!(homes(), [if arch < 75 { "second" } else { "first" }; 3]);
    });
}

#[test]
fn libraries_that_predate_a_card_are_passed_over_for_a_later_copy() {
    run_on_cards(CARDS, installed(&[OLD, NEW]), |_, arch| {
        assert_eq!(homes(), [if arch < 100 { "first" } else { "second" }; 3]);
    });
}

#[track_caller]
fn assert_refused(library: Result<PathBuf>, parts: [&str; 2]) {
    let error = library.unwrap_err();
    let says = parts.iter().all(|part| error.to_string().contains(part));
    assert!(says && matches!(error, Error::MissingLibrary { .. }), "{error}");
}

#[test]
fn with_no_copy_for_an_old_card_the_error_says_what_to_install() {
    run_on_cards(&[60, 61, 70], installed(&[NEW]), |_, _| {
        let [nvrtc, cublaslt, cudnn] = libraries();
        assert_refused(nvrtc, ["NVRTC 13.0 cannot compile", "--upgrade nvidia-cuda-nvrtc-cu12)"]);
        assert_refused(cublaslt, ["CUDA older than 13.0", "--upgrade nvidia-cublas-cu12)"]);
        assert_refused(cudnn, ["cuDNN older than 9.11", "--upgrade 'nvidia-cudnn-cu12<9.11')"]);
    });
}

#[test]
fn with_no_copy_for_a_new_card_the_error_says_what_to_install() {
    run_on_cards(&[100, 120], installed(&[OLD]), |driver, _| {
        driver.set_version(12, 8);
        let [nvrtc, cublaslt, cudnn] = libraries();
        assert_refused(nvrtc, ["NVRTC 12.4 cannot compile", "'nvidia-cuda-nvrtc-cu12>=12.8'"]);
        assert_refused(cublaslt, ["CUDA 12.8 or later", "'nvidia-cublas-cu12>=12.8'"]);
        assert_refused(cudnn, ["cuDNN 9.7 or later", "'nvidia-cudnn-cu12>=9.7'"]);
    });
}

#[test]
fn a_cudnn_with_no_header_is_known_by_its_name_or_once_it_is_open() {
    const DROPPED: Release = ((12, 9), (9, 11));
    run_on_cards(&[61], installed(&[DROPPED, OLD]), |driver, _| {
        let shim = driver.folder().join("first/lib/libcudnn.so.9");
        fs::remove_dir_all(driver.folder().join("first/include")).unwrap();
        fs::rename(&shim, shim.with_extension("9.11.0")).unwrap();
        std::os::unix::fs::symlink(shim.with_extension("9.11.0"), &shim).unwrap();
        assert_eq!(homes(), ["first", "first", "second"]);
    });
    run_on_cards(&[60], installed(&[DROPPED, OLD]), |driver, _| {
        fs::remove_dir_all(driver.folder().join("first/include")).unwrap();
        let [.., cudnn] = libraries();
        assert_refused(cudnn, ["older than 9.11, not 9.11", "cannot be loaded beside"]);
    });
}

#[test]
fn a_card_that_nvrtc_does_not_know_runs_cubins_for_an_earlier_one_of_its_generation() {
    run_on_cards(&[121], installed(&[((12, 8), (9, 7))]), |_, _| {
        let card = Context::new(0).unwrap();
        let (compiler, arch) = Compiler::load_for_card(&card).unwrap();
        assert_eq!(arch, 120);
        Module::load(&card, &compiler.compile("", arch, &[]).unwrap()).unwrap();
    });
}

/// Checks that a kernel is allowed just what the table says, and gives that in KiB.
fn shared_kib(driver: &StandIn) -> u32 {
    extern "C" fn idle(_: *const *const c_void) {}
    driver.define_kernel("idle", idle);
    let card = Context::new(0).unwrap();
    let kernel = Module::load(&card, b"").unwrap().function("idle").unwrap();
    let most = card.architecture().shared_bytes;
    kernel.allow_shared_bytes(most).unwrap();
    let message = kernel.allow_shared_bytes(most + 1).unwrap_err().to_string();
    assert!(message.contains(&format!("this card gives a block {most}")), "{message}");
    most >> 10
}

#[test]
fn a_block_gets_the_shared_memory_of_its_card_and_a_refusal_names_it() {
    let archs = [50, 60, 61, 70, 75, 80, 86, 89, 90, 100, 120];
    let kib = [48, 48, 48, 96, 64, 163, 99, 99, 227, 227, 99];
    run_on_cards(&archs, installed(&[]), |driver, arch| {
        assert_eq!(shared_kib(driver), kib[archs.binary_search(&arch).unwrap()]);
    });
}

#[test]
fn a_card_tells_its_architecture_without_a_context() {
    run_on_cards(&[61, 86], installed(&[]), |driver, arch| {
        assert_eq!(Context::architecture_of(1).unwrap().has_bf16_and_tf32, arch == 86);
        assert_eq!(driver.usage(1).contexts, 0);
        assert!(Context::architecture_of(2).is_err());
    });
}

#[test]
fn a_card_that_acts_as_an_older_one_takes_its_limits_and_its_cudnn() {
    let prepare = |root: &Path, child: &mut Command| {
        installed(&[NEW, OLD])(root, child);
        child.env("CUDA_SYS_ACT_AS", "sm_60");
    };
    run_on_cards(&[90], prepare, |driver, _| {
        let card = Context::new(0).unwrap();
        assert_eq!((card.compute_capability(), card.architecture().name), ((9, 0), "Pascal"));
        assert_eq!((shared_kib(driver), homes()), (48, ["first", "first", "second"]));
    });
}

#[test]
fn a_card_cannot_act_as_a_newer_one_or_as_none() {
    for (arch, wish) in [(61, "sm_75"), (86, "pascal"), (89, "sm_35")] {
        run_on_cards(
            &[arch],
            |_, child| _ = child.env("CUDA_SYS_ACT_AS", wish),
            |_, _| {
                let message = Context::new(0).unwrap_err().to_string();
                assert!(message.contains(&format!("CUDA_SYS_ACT_AS is {wish:?}")), "{message}");
            },
        );
    }
}

#[test]
fn a_driver_that_would_load_every_kernel_is_asked_not_to_unless_the_user_has_chosen() {
    const VARIABLE: &str = "CUDA_MODULE_LOADING";
    for (arch, minor, chosen, expected) in
        [(61, 1, None, Some("LAZY")), (75, 0, Some("EAGER"), Some("EAGER")), (86, 2, None, None)]
    {
        let prepare = |_: &Path, child: &mut Command| {
            child.env_remove(VARIABLE).envs(chosen.map(|value| (VARIABLE, value)));
        };
        run_on_cards(&[arch], prepare, |driver, _| {
            driver.set_version(12, minor);
            // This loads the driver, and does not yet start it.
            cuda_sys::driver_version().unwrap();
            assert_eq!(std::env::var(VARIABLE).ok().as_deref(), expected);
        });
    }
}

#[test]
fn not_ready_means_out_of_memory_only_from_a_call_that_takes_memory() {
    stand_in::run(|driver| {
        let card = Context::new(0).unwrap();
        driver.act_as_wsl();
        assert!(cuda_sys::DeviceBuffer::new(&card, 2 << 30).unwrap_err().is_out_of_memory());
        driver.fail("cuCtxSynchronize", 0, cuda_sys::sys::driver::CUDA_ERROR_NOT_READY);
        assert!(!card.synchronize().unwrap_err().is_out_of_memory());
    });
}
