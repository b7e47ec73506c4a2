//! Loading cuDNN, which comes in parts.
//!
//! `libcudnn.so.9` is a shim. It and its parts open one another, cuBLASLt and NVRTC by bare name,
//! so they may miss them or find another version's, and then they abort the process. The loader
//! matches a bare name to a library that is already open, so all are opened by path beforehand.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use crate::library::Library;
use crate::nvrtc::Compiler;
use crate::sys::cudnn::Api;
use crate::{Error, Result, search};

/// The parts that the graph API cannot do without. The first is the one that the others link to.
const PARTS: [&str; 4] = ["graph", "heuristic", "engines_precompiled", "engines_runtime_compiled"];

/// Loads the first whole copy, if it was built for a CUDA major version that passes `check`.
pub(super) fn load(check: impl Fn(u32) -> Result<()>) -> Result<(Api, PathBuf)> {
    search::find("cuDNN 9", &["libcudnn.so.9".into()], |shim| {
        let api = Api::load(shim)?;
        let path = shim.path_of("cudnnGetVersion");
        let path = path.canonicalize().unwrap_or(path);
        let parts = PARTS.map(|part| path.with_file_name(format!("libcudnn_{part}.so.9")));
        if let Some(missing) = parts.iter().find(|part| !part.exists()) {
            return Err(Error::Unsupported(format!("{} is missing", missing.display())));
        }

        // Only the open library tells its CUDA version, and it cannot be unloaded again. The parts
        // of a second copy would link to it.
        static OPENED: OnceLock<PathBuf> = OnceLock::new();
        let opened = OPENED.get_or_init(|| path.clone());
        if *opened != path {
            let opened = opened.display();
            return Err(Error::Unsupported(format!("it cannot be loaded beside {opened}")));
        }
        let major = cuda_major(&open(&parts[0])?)?;
        check(major)?;
        open_dependencies(major)?;

        for part in &parts {
            open(part)?;
        }
        // Later releases add parts.
        for part in path.parent().map_or(vec![], |folder| search::children(folder, "libcudnn_")) {
            if part.to_string_lossy().ends_with(".so.9") {
                let _ = open(&part);
            }
        }
        Ok((api, path))
    })
}

fn open(path: &Path) -> Result<Library> {
    Library::open(path).map_err(Error::Unsupported)
}

/// The builds for CUDA 12 and 13 have the same file names.
fn cuda_major(graph: &Library) -> Result<u32> {
    // SAFETY: that is the function's type, and it has no preconditions.
    let version =
        unsafe { graph.function::<unsafe extern "C" fn() -> usize>("cudnnGetCudartVersion")?() };
    Ok(version as u32 / 1000)
}

fn open_dependencies(major: u32) -> Result<()> {
    search::find("cuBLASLt", &[format!("libcublasLt.so.{major}")], |_| Ok(()))?;
    // Without these cuDNN only offers fewer engines.
    let _ = search::find("cuBLAS", &[format!("libcublas.so.{major}")], |_| Ok(()));
    let _ = Compiler::find("NVRTC", &[major], |_| Ok(()));
    Ok(())
}
