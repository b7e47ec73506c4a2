//! A stand-in driver for tests: two 1 GiB cards in host memory, with counters and injected faults.
//!
//! A process loads its driver once, so [`run`] repeats the calling test in a child process.
//!
//! ```no_run
//! cuda_sys::stand_in::run(|driver| {
//!     driver.set_capacity(1, 0);
//!     let context = cuda_sys::Context::new(1).unwrap();
//!     assert!(cuda_sys::DeviceBuffer::new(&context, 1).unwrap_err().is_out_of_memory());
//! });
//! ```
//!
//! This is test code: it panics when misused.

use std::ffi::{CString, c_char, c_int, c_void};
use std::path::Path;
use std::process::Command;
use std::{env, fs, thread};

use crate::driver::DRIVER_VARIABLE;
use crate::library::Library;
use crate::sys::driver::CUresult;

/// The shared library. Under their names it also passes for NVRTC, cuBLASLt, cuDNN and NCCL.
pub const IMAGE: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/stand-in.so"));

/// Set in the child, to its temporary folder.
const FOLDER_VARIABLE: &str = "CUDA_SYS_STAND_IN";
const FILE: &str = "libcuda.so.1";
/// Set by [`set_machine`], to the cards' architecture.
const ARCH_VARIABLE: &str = "STAND_IN_ARCH";

/// Runs `test` in a child process whose driver is the stand-in. It must be a test's whole body.
pub fn run(test: impl FnOnce(&StandIn)) {
    run_with(|_, _| {}, test);
}

/// Like [`run`], but first lets `prepare` fill a temporary folder and set the child's environment.
pub fn run_with(prepare: impl FnOnce(&Path, &mut Command), test: impl FnOnce(&StandIn)) {
    if let Some(folder) = env::var_os(FOLDER_VARIABLE) {
        return test(&StandIn(Path::new(&folder).into()));
    }
    let folder = tempfile::tempdir().expect("a temporary folder");
    let driver = folder.path().join(FILE);
    fs::write(&driver, IMAGE).expect("room for the stand-in driver");

    let this = thread::current();
    let mut child = Command::new(env::current_exe().expect("the test program's path"));
    child.arg(this.name().expect("the test's own thread, which bears its name"));
    child.args(["--exact", "--include-ignored", "--nocapture", "--color=never"]);
    child.env(FOLDER_VARIABLE, folder.path()).env(DRIVER_VARIABLE, driver);
    prepare(folder.path(), &mut child);

    let output = child.output().expect("a child process");
    let [out, err] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    let passed = output.status.success() && out.contains(" 1 passed;");
    assert!(passed, "{child:?} did not pass ({}):\n{out}\n{err}", output.status);
}

/// Like [`run_with`], once for each of `archs`, on the machine of [`set_machine`].
pub fn run_on_cards(
    archs: &[u32],
    prepare: impl Fn(&Path, &mut Command),
    test: impl Fn(&StandIn, u32),
) {
    let chosen = env::var(ARCH_VARIABLE).ok();
    for &arch in archs.iter().filter(|arch| chosen.as_ref().is_none_or(|c| *c == arch.to_string()))
    {
        let prepare = |folder: &Path, child: &mut Command| {
            set_machine(child, folder, arch);
            prepare(folder, child);
        };
        run_with(prepare, |driver| test(driver, arch));
    }
}

/// Gives a process stand-in cards of `sm_{arch}`, and no library but those that are [installed](install)
/// under `folder/first` and then `folder/second`.
///
/// The driver also reads `STAND_IN_DRIVER`, such as 12040 for CUDA 12.4, and
/// `STAND_IN_VIRTUAL_MEMORY`, which may be 0.
pub fn set_machine(process: &mut Command, folder: &Path, arch: u32) {
    fs::write(folder.join(FILE), IMAGE).expect("room for the stand-in driver");
    process.env(DRIVER_VARIABLE, folder.join(FILE)).env(ARCH_VARIABLE, arch.to_string());
    process.env("CUDA_HOME", folder.join("first")).env("CUDA_PATH", folder.join("second"));
    process.env("GPU_TENSOR_CACHE", "").env_remove("CUDA_SYS_ACT_AS");
}

/// Whether the search must stop before it reaches any library that is really installed.
pub(crate) fn hides_installed_libraries() -> bool {
    env::var_os(ARCH_VARIABLE).is_some()
}

/// Puts stand-ins for these releases of NVRTC and cuBLASLt, and of cuDNN, under `home`, as wheels
/// lay them out. They compute nothing.
pub fn install(home: &Path, (major, minor): (u32, u32), cudnn: (u32, u32)) {
    let write = |name: &str, contents: &[u8]| {
        let path = home.join(name);
        fs::create_dir_all(path.parent().expect("a folder")).expect("room for a folder");
        fs::write(path, contents).expect("room for a stand-in library");
    };
    write(&format!("lib/libnvrtc.so.{major}"), IMAGE);
    write(&format!("lib/libnvrtc-builtins.so.{major}.{minor}"), IMAGE);
    write(&format!("lib/libcublasLt.so.{major}"), IMAGE);
    for part in ["", "_graph", "_heuristic", "_engines_precompiled", "_engines_runtime_compiled"] {
        write(&format!("lib/libcudnn{part}.so.9"), IMAGE);
    }
    write("include/cudnn_version.h", format!("#define CUDNN_MINOR {}\n", cudnn.1).as_bytes());
    write("lib/cuda-release", format!("{major}{minor:02}").as_bytes());
    write("lib/cudnn-release", format!("{}{:02}", cudnn.0, cudnn.1).as_bytes());
}

/// The controls of the stand-in driver.
#[derive(Debug)]
pub struct StandIn(Box<Path>);

/// What one card has seen.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Usage {
    /// How often its primary context was retained.
    pub contexts: usize,
    /// How many calls concerned it.
    pub calls: usize,
    /// The memory that is allocated now.
    pub bytes: usize,
    /// The size of the address ranges that are reserved now.
    pub addresses: usize,
    /// The streams, events, modules, allocations, ranges and mappings that exist now.
    pub objects: usize,
    /// How many kernels were launched.
    pub launches: usize,
    /// How often the host has waited for it.
    pub waits: usize,
}

/// Does the work of a whole grid on the host, given one pointer for each parameter. Device
/// addresses are host addresses. It must not call the driver.
pub type Kernel = unsafe extern "C" fn(arguments: *const *const c_void);

/// Calls a control, given its C signature.
macro_rules! control {
    ($stand_in:expr, $name:ident($($argument:expr => $type:ty),*)) => {{
        let library = Library::open(&$stand_in.0.join(FILE)).expect("the stand-in driver");
        // SAFETY: the signature is that in driver.c, and pointers are to live values.
        unsafe {
            let function = library.function::<unsafe extern "C" fn($($type),*)>(stringify!($name));
            function.expect("a control")($($argument),*)
        }
    }};
}

impl StandIn {
    /// The temporary folder that [`run_with`] prepared.
    pub fn folder(&self) -> &Path {
        &self.0
    }

    /// The counters of a card.
    pub fn usage(&self, ordinal: usize) -> Usage {
        let (card, mut usage) = (card(ordinal), Usage::default());
        control!(self, stand_in_usage(card => c_int, &raw mut usage => *mut Usage));
        usage
    }

    /// Sets the CUDA version that it claims, in place of 13.0. Call it before any other use.
    pub fn set_version(&self, major: u8, minor: u8) {
        let number = c_int::from(major) * 1000 + c_int::from(minor) * 10;
        control!(self, stand_in_set_version(number => c_int));
    }

    /// Sets a card's size. Shrinking it acts like another process taking the memory.
    pub fn set_capacity(&self, ordinal: usize, bytes: usize) {
        let card = card(ordinal);
        control!(self, stand_in_set_capacity(card => c_int, bytes => usize));
    }

    /// Makes a full card say "not ready", and only once the memory is made accessible, as WSL2 can.
    pub fn act_as_wsl(&self) {
        control!(self, stand_in_act_as_wsl());
    }

    /// Fails every later call on a card with a sticky error, as after a kernel's wild access.
    pub fn lose_context(&self, ordinal: usize) {
        let card = card(ordinal);
        control!(self, stand_in_lose_context(card => c_int));
    }

    /// Whether it refuses to lock the host's memory.
    pub fn refuse_locks(&self, refuses: bool) {
        control!(self, stand_in_refuse_locks(refuses => bool));
    }

    /// Lets `skip` calls to a function succeed, and fails the next one with `status`.
    pub fn fail(&self, function: &str, skip: u16, status: CUresult) {
        let name = CString::new(function).expect("a function's name");
        let (name, skip) = (name.as_ptr(), skip.into());
        control!(self, stand_in_fail(name => *const c_char, skip => c_int, status => CUresult));
    }

    /// Gives every module a kernel of this name. Modules have no others.
    pub fn define_kernel(&self, name: &str, body: Kernel) {
        let name = CString::new(name).expect("a kernel's name");
        let name = name.as_ptr();
        control!(self, stand_in_define_kernel(name => *const c_char, body => Kernel));
    }
}

fn card(ordinal: usize) -> c_int {
    assert!(ordinal < 2, "the stand-in driver has two cards");
    ordinal as c_int
}
