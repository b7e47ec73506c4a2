//! Which library is chosen, and what is said when there is none.

use std::fs;
use std::path::Path;
use std::process::Command;

use cuda_sys::nvrtc::Compiler;
use cuda_sys::{Context, Error, stand_in};

const WHEELS: &str = "venv/lib/python3.12/site-packages/nvidia";
/// Only the stand-in supports it, so an NVRTC that is really installed never interferes.
const STAND_IN_ARCH: u32 = 1;

fn install(folder: &Path, major: u32) {
    fs::create_dir_all(folder).unwrap();
    for file in [format!("libnvrtc.so.{major}"), format!("libnvrtc-builtins.so.{major}.0")] {
        fs::write(folder.join(file), stand_in::IMAGE).unwrap();
    }
}

/// Puts one major version in `CUDA_HOME`, and both in a virtual environment.
fn with_home(major: u32) -> impl FnOnce(&Path, &mut Command) {
    move |root, child| {
        install(&root.join("home/lib64"), major);
        install(&root.join(WHEELS).join("cuda_nvrtc/lib"), 12);
        install(&root.join(WHEELS).join("cu13/lib"), 13);
        child.env("CUDA_HOME", root.join("home")).env("VIRTUAL_ENV", root.join("venv"));
    }
}

#[test]
fn cuda_home_wins_over_a_newer_library() {
    stand_in::run_with(with_home(12), |driver| {
        let compiler = Compiler::load().unwrap();
        assert_eq!(compiler.path(), driver.folder().join("home/lib64/libnvrtc.so.12"));
        assert_eq!(compiler.version(), (12, 0));
    });
}

#[test]
fn a_library_newer_than_the_driver_is_passed_over() {
    stand_in::run_with(with_home(13), |driver| {
        driver.set_version(12, 4);
        assert_eq!(Compiler::load().unwrap().version().0, 12);
        let wheel = driver.folder().join(WHEELS).join("cuda_nvrtc/lib/libnvrtc.so.12");
        assert_eq!(Compiler::load_for(STAND_IN_ARCH).unwrap().path(), wheel);

        let message = Compiler::load_for(13).unwrap_err().to_string();
        assert!(message.contains("supports CUDA 12.4, and 13.0 is needed"), "{message}");
    });
}

#[test]
fn a_library_that_cannot_serve_the_card_is_passed_over() {
    stand_in::run_with(with_home(13), |_| {
        assert_eq!(Compiler::load_for(STAND_IN_ARCH).unwrap().version(), (13, 0));
        assert_eq!(Compiler::load_for(12).unwrap().version(), (12, 0));
    });
}

#[test]
fn a_failed_search_lists_each_place_and_its_fault() {
    let prepare = |root: &Path, child: &mut Command| {
        fs::create_dir(root.join("lib")).unwrap();
        fs::write(root.join("lib/libnvrtc.so.13"), "not a library").unwrap();
        child.env("CUDA_HOME", root);
    };
    stand_in::run_with(prepare, |driver| {
        let message = Compiler::load_for(STAND_IN_ARCH).unwrap_err().to_string();
        let root = driver.folder().display();
        for part in [
            "NVRTC for sm_1 (libnvrtc.so.13 or libnvrtc.so.12)",
            &format!("\n  {root}/lib/libnvrtc.so.13: "),
            &format!("\n  {root}/lib64: not there"),
        ] {
            assert!(message.contains(part), "{part:?} is not in: {message}");
        }
    });
}

#[test]
fn a_missing_driver_is_an_error_that_names_the_file() {
    let prepare = |root: &Path, child: &mut Command| {
        child.env("CUDA_SYS_DRIVER", root.join("absent.so"));
    };
    stand_in::run_with(prepare, |_| {
        let error = Context::new(0).unwrap_err();
        assert!(matches!(error, Error::MissingLibrary { .. }));
        assert!(error.to_string().contains("absent.so"), "{error}");
        assert_eq!(cuda_sys::device_count(), Err(error));
    });
}

#[test]
fn a_missing_symbol_is_an_error_that_names_it_and_the_file() {
    let prepare = |root: &Path, child: &mut Command| {
        let (mut image, symbol) = (stand_in::IMAGE.to_vec(), b"cuMemSetAccess\0");
        while let Some(at) = image.windows(symbol.len()).position(|bytes| bytes == symbol) {
            image[at] = b'_';
        }
        fs::write(root.join("partial.so"), image).unwrap();
        child.env("CUDA_SYS_DRIVER", root.join("partial.so"));
    };
    stand_in::run_with(prepare, |driver| {
        let Err(Error::MissingSymbol { symbol, path, .. }) = Context::new(0) else { panic!() };
        assert_eq!((symbol, path), ("cuMemSetAccess", driver.folder().join("partial.so")));
    });
}
