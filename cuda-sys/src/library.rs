//! Opening a shared library, and calling into it.

use std::ffi::{CStr, CString, OsStr, c_char, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::{Error, Result};

/// A shared library. Dropping it does not close it: NVIDIA's leave threads and exit handlers behind.
pub(crate) struct Library {
    handle: *mut c_void,
    name: PathBuf,
}

impl Library {
    /// Opens a path, or has the system's loader find a bare name. The error is the loader's.
    pub fn open(name: &Path) -> std::result::Result<Self, String> {
        let c_name = CString::new(name.as_os_str().as_bytes()).map_err(|e| e.to_string())?;
        // SAFETY: the name is a C string, and `dlerror` returns one or null.
        unsafe {
            let handle = libc::dlopen(c_name.as_ptr(), libc::RTLD_LAZY | libc::RTLD_LOCAL);
            if handle.is_null() {
                return Err(text(libc::dlerror()).unwrap_or_else(|| name.display().to_string()));
            }
            Ok(Self { handle, name: name.to_owned() })
        }
    }

    /// Looks up a function.
    ///
    /// # Safety
    /// `F` must be the function's pointer type.
    pub unsafe fn function<F: Copy>(&self, symbol: &'static str) -> Result<F> {
        const { assert!(size_of::<F>() == size_of::<*mut c_void>()) };
        let address = self.address(symbol);
        if address.is_null() {
            return Err(Error::MissingSymbol { symbol, path: self.name.clone() });
        }
        // SAFETY: the caller vouches for the type, and the sizes agree.
        Ok(unsafe { std::mem::transmute_copy(&address) })
    }

    /// The file that defines `symbol`, which tells where the loader found a bare name.
    pub fn path_of(&self, symbol: &str) -> PathBuf {
        // SAFETY: all zeros is a valid `Dl_info`, and a successful call leaves a C string in it.
        unsafe {
            let mut info: libc::Dl_info = std::mem::zeroed();
            if libc::dladdr(self.address(symbol), &mut info) == 0 || info.dli_fname.is_null() {
                return self.name.clone();
            }
            OsStr::from_bytes(CStr::from_ptr(info.dli_fname).to_bytes()).into()
        }
    }

    /// Closes a library that has done no more than report its version.
    ///
    /// # Safety
    /// None of its functions may be called again.
    pub unsafe fn close(self) {
        // SAFETY: the caller's promise.
        unsafe { libc::dlclose(self.handle) };
    }

    fn address(&self, symbol: &str) -> *mut c_void {
        // SAFETY: the handle stays open and the name is a C string.
        CString::new(symbol)
            .map_or(std::ptr::null_mut(), |s| unsafe { libc::dlsym(self.handle, s.as_ptr()) })
    }
}

/// Copies a string that a library returned.
///
/// # Safety
/// `pointer` must be null or point to a C string.
pub(crate) unsafe fn text(pointer: *const c_char) -> Option<String> {
    // SAFETY: the caller's promise.
    (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into_owned())
}

/// The string that a library wrote at the start of a buffer.
pub(crate) fn text_in(buffer: &[u8]) -> String {
    let end = buffer.iter().position(|&byte| byte == 0).unwrap_or(buffer.len());
    String::from_utf8_lossy(&buffer[..end]).trim_end().to_owned()
}

/// Makes a C string of the caller's text.
pub(crate) fn c_string(what: &str, text: &str) -> Result<CString> {
    CString::new(text).map_err(|_| Error::Invalid(format!("{what} contains a NUL byte")))
}

/// Calls a function from a table, and has the table's `check` turn its status into a `Result`.
macro_rules! call {
    ($api:expr, $function:ident($($argument:expr),* $(,)?)) => {{
        let api = &$api;
        api.check(stringify!($function), (api.$function)($($argument),*))
    }};
}
pub(crate) use call;

/// A library's opaque handle, which may be used from any thread.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Shared<T>(pub T);

// SAFETY: the pointer is only ever handed back to its library, which locks what it shares. The
// owners of the few objects that are not thread-safe keep them behind a mutex.
unsafe impl<T> Send for Shared<*mut T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Shared<*mut T> {}
