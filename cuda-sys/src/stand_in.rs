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

/// The shared library. As `libnvrtc.so.N` it also passes for NVRTC, and as `libnccl.so.2` for NCCL.
pub const IMAGE: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/stand-in.so"));

/// Set in the child, to its temporary folder.
const FOLDER_VARIABLE: &str = "CUDA_SYS_STAND_IN";
const FILE: &str = "libcuda.so.1";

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
    assert!(passed, "the child did not pass ({}):\n{out}\n{err}", output.status);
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

    /// Fails every later call on a card with a sticky error, as after a kernel's wild access.
    pub fn lose_context(&self, ordinal: usize) {
        let card = card(ordinal);
        control!(self, stand_in_lose_context(card => c_int));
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
