//! Compiling CUDA C++ at run time. It needs neither a GPU nor a driver.

use std::ffi::c_char;
use std::path::{Path, PathBuf};
use std::ptr::{null, null_mut};

use crate::driver::Driver;
use crate::error::ensure;
use crate::library::{Library, c_string, call, text, text_in};
use crate::search::{self, MAJORS};
use crate::sys::nvrtc::{self as sys, Api};
use crate::{Context, Error, Result};

/// One installed copy of NVRTC. Many threads may compile with it at once.
#[derive(Clone, Debug)]
pub struct Compiler {
    api: Api,
    path: PathBuf,
    version: (u32, u32),
    archs: Vec<i32>,
}

impl Compiler {
    /// Loads the first copy whose output the driver can run, or failing that the first of all.
    pub fn load() -> Result<Self> {
        Self::find("NVRTC", &MAJORS, Self::fits_driver)
            .or_else(|_| Self::find("NVRTC", &MAJORS, |_| Ok(())))
    }

    /// Loads the first copy that compiles for `arch`, and whose output the driver, if any, can run.
    pub fn load_for(arch: u32) -> Result<Self> {
        Self::find_for(arch, &MAJORS)
    }

    /// Loads a copy that serves a card, and gives the architecture to compile for. That is the
    /// card's own or, if no copy knows it yet, an earlier one of its major version, whose cubins
    /// it also runs.
    #[doc(hidden)]
    pub fn load_for_card(card: &Context) -> Result<(Self, u32)> {
        let (own, load) = (card.arch(), |arch| Self::load_for(arch).map(|found| (found, arch)));
        load(own).or_else(|error| {
            let earlier = (own / 10 * 10..own).rev().find_map(|arch| load(arch).ok());
            earlier.ok_or_else(|| error.advising(&card.packages().nvrtc))
        })
    }

    /// The major and minor version.
    pub fn version(&self) -> (u32, u32) {
        self.version
    }

    /// The library's file.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Whether it compiles for an architecture, given as 90 for `sm_90`.
    pub fn supports(&self, arch: u32) -> bool {
        i32::try_from(arch).is_ok_and(|arch| self.archs.contains(&arch))
    }

    /// Compiles a source that includes no headers to a cubin for `sm_{arch}`, or for the variant of it
    /// that `options` name, such as `--gpu-architecture=sm_90a`.
    pub fn compile(&self, source: &str, arch: u32, options: &[&str]) -> Result<Vec<u8>> {
        self.require_arch(arch)?;
        let target = format!("--gpu-architecture=sm_{arch}");
        let is_named = options.iter().any(|option| option.starts_with(&target));
        let options = [&[target.as_str()][usize::from(is_named)..], options].concat();
        let options: Vec<_> =
            options.iter().map(|option| c_string("an option", option)).collect::<Result<_>>()?;
        let options: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();

        let (api, program) = (&self.api, Program::new(&self.api, source)?);
        // SAFETY: the program is alive, and the options are that many C strings.
        let status = unsafe {
            (api.nvrtcCompileProgram)(program.raw, options.len() as i32, options.as_ptr())
        };
        if let Err(error) = api.check("nvrtcCompileProgram", status) {
            let log = program.output(
                "nvrtcGetProgramLog",
                api.nvrtcGetProgramLogSize,
                api.nvrtcGetProgramLog,
            )?;
            let log = text_in(&log);
            return Err(if log.is_empty() { error } else { Error::Compile { arch, log } });
        }
        let cubin = program.output("nvrtcGetCUBIN", api.nvrtcGetCUBINSize, api.nvrtcGetCUBIN)?;
        ensure!(!cubin.is_empty(), "with these options NVRTC makes no cubin");
        Ok(cubin)
    }

    pub(crate) fn find_for(arch: u32, majors: &[u32]) -> Result<Self> {
        Self::find(&format!("NVRTC for sm_{arch}"), majors, |compiler| {
            compiler.fits_driver().and(compiler.require_arch(arch))
        })
    }

    fn find(what: &str, majors: &[u32], check: impl Fn(&Self) -> Result<()>) -> Result<Self> {
        let files: Vec<_> = majors.iter().map(|major| format!("libnvrtc.so.{major}")).collect();
        search::find(what, &files, |library| {
            let compiler = Self::open(library)?;
            check(&compiler)?;
            compiler.load_builtins()?;
            Ok(compiler)
        })
    }

    fn open(library: &Library) -> Result<Self> {
        let api = Api::load(library)?;
        let (mut major, mut minor, mut count) = (0, 0, 0);
        // SAFETY: the results go to locals, and the list has the length that NVRTC gave.
        let archs = unsafe {
            call!(api, nvrtcVersion(&mut major, &mut minor))?;
            call!(api, nvrtcGetNumSupportedArchs(&mut count))?;
            let mut archs = vec![0; count as usize];
            call!(api, nvrtcGetSupportedArchs(archs.as_mut_ptr()))?;
            archs
        };
        let path = library.path_of("nvrtcVersion");
        Ok(Self { api, path, version: (major as u32, minor as u32), archs })
    }

    /// NVRTC opens its builtins by bare name, and some builds do not look beside themselves.
    /// The loader matches that name to a copy that is already open.
    fn load_builtins(&self) -> Result<()> {
        let (major, minor) = self.version;
        let file = format!("libnvrtc-builtins.so.{major}.{minor}");
        let real = self.path.canonicalize().unwrap_or_else(|_| self.path.clone());
        Library::open(&real.with_file_name(&file))
            .or_else(|_| Library::open(&self.path.with_file_name(&file)))
            .or_else(|_| Library::open(Path::new(&file)))
            .map(drop)
            .map_err(Error::Unsupported)
    }

    fn fits_driver(&self) -> Result<()> {
        Driver::get().map_or(Ok(()), |driver| driver.require_major(self.version.0))
    }

    fn require_arch(&self, arch: u32) -> Result<()> {
        if self.supports(arch) {
            return Ok(());
        }
        let ((major, minor), archs) = (self.version, &self.archs);
        Err(Error::Unsupported(format!(
            "NVRTC {major}.{minor} cannot compile for sm_{arch}, only for {archs:?}"
        )))
    }
}

struct Program<'a> {
    api: &'a Api,
    raw: sys::nvrtcProgram,
}

type Getter<T> = unsafe extern "C" fn(sys::nvrtcProgram, *mut T) -> sys::nvrtcResult;

impl<'a> Program<'a> {
    fn new(api: &'a Api, source: &str) -> Result<Self> {
        let source = c_string("the source", source)?;
        let (mut raw, name) = (null_mut(), c"kernel.cu".as_ptr());
        // SAFETY: NVRTC copies both strings, and is given no headers.
        unsafe {
            call!(api, nvrtcCreateProgram(&mut raw, source.as_ptr(), name, 0, null(), null()))
        }?;
        Ok(Self { api, raw })
    }

    /// Fetches the log or the cubin, given the pair of functions for it.
    fn output(
        &self,
        call: &'static str,
        size: Getter<usize>,
        get: Getter<c_char>,
    ) -> Result<Vec<u8>> {
        let mut bytes = 0;
        // SAFETY: the program is alive, and the buffer has the size that NVRTC gave.
        unsafe {
            self.api.check(call, size(self.raw, &mut bytes))?;
            let mut buffer = vec![0u8; bytes];
            if bytes > 0 {
                self.api.check(call, get(self.raw, buffer.as_mut_ptr().cast()))?;
            }
            Ok(buffer)
        }
    }
}

impl Drop for Program<'_> {
    fn drop(&mut self) {
        // SAFETY: this is the only owner.
        unsafe { (self.api.nvrtcDestroyProgram)(&mut self.raw) };
    }
}

impl Api {
    fn check(&self, call: &'static str, status: sys::nvrtcResult) -> Result<()> {
        if status == sys::NVRTC_SUCCESS {
            return Ok(());
        }
        // SAFETY: it returns a static string for any value.
        let message = unsafe { text((self.nvrtcGetErrorString)(status)) }.unwrap_or_default();
        Err(Error::Library { call, code: status.0, message })
    }
}
