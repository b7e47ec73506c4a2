//! Compiled code on a card, and the kernels in it.

use std::fmt;
use std::ptr::{null_mut, without_provenance_mut};
use std::sync::Arc;

use crate::error::ensure;
use crate::graph::between_captures;
use crate::library::{Shared, c_string, text_in};
use crate::sys::driver as cu;
use crate::{Context, Result};

/// Code loaded on a card. Unloading it, when its last function drops, waits for the card.
#[derive(Clone, Debug)]
pub struct Module(Arc<Loaded>);

#[derive(Debug)]
struct Loaded {
    context: Context,
    raw: Shared<cu::CUmodule>,
}

/// A kernel, which keeps its module loaded.
#[derive(Clone, Debug)]
pub struct Function(Arc<Found>);

#[derive(Clone, Debug)]
struct Found {
    module: Module,
    raw: Shared<cu::CUfunction>,
    name: Box<str>,
    switches: Vec<Switch>,
}

/// An attribute that a kernel's launches turn on, as the driver reads it.
#[derive(Clone)]
#[repr(transparent)]
pub(crate) struct Switch(cu::CUlaunchAttribute);

// SAFETY: other attributes hold pointers, but this one holds an `int`.
unsafe impl Send for Switch {}
// SAFETY: as above.
unsafe impl Sync for Switch {}

impl fmt::Debug for Switch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.id.fmt(f)
    }
}

impl Module {
    /// Loads a cubin, or PTX text with or without a final NUL.
    pub fn load(context: &Context, image: &[u8]) -> Result<Self> {
        // The driver takes no length, so it would read past the end of a file that was cut short.
        ensure!(!is_truncated_elf(image), "the cubin is cut short, at {} bytes", image.len());
        let image = [image, b"\0"].concat();

        let mut log = [0u8; 4096];
        let mut options = [cu::CU_JIT_ERROR_LOG_BUFFER, cu::CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES];
        let mut values = [log.as_mut_ptr().cast(), without_provenance_mut(log.len())];
        let (api, mut raw) = (context.enter()?, null_mut());
        // SAFETY: the image is whole or NUL-terminated, and each option has its value.
        let status = unsafe {
            let (options, values) = (options.as_mut_ptr(), values.as_mut_ptr());
            (api.cuModuleLoadDataEx)(&mut raw, image.as_ptr().cast(), 2, options, values)
        };
        if status != cu::CUDA_SUCCESS {
            return Err(api.error("cuModuleLoadDataEx", status, &text_in(&log)));
        }
        Ok(Self(Arc::new(Loaded { context: context.clone(), raw: Shared(raw) })))
    }

    /// Finds a kernel by its symbol, which is its plain name if it is `extern "C"`.
    pub fn function(&self, name: &str) -> Result<Function> {
        let symbol = c_string("the kernel's name", name)?;
        let (api, mut raw) = (self.0.context.enter()?, null_mut());
        // SAFETY: the module is loaded, and the result goes to a local.
        match unsafe { (api.cuModuleGetFunction)(&mut raw, self.0.raw.0, symbol.as_ptr()) } {
            cu::CUDA_SUCCESS => {
                let (module, raw, name) = (self.clone(), Shared(raw), name.into());
                Ok(Function(Arc::new(Found { module, raw, name, switches: Vec::new() })))
            }
            status => Err(api.error("cuModuleGetFunction", status, name)),
        }
    }
}

impl Drop for Loaded {
    fn drop(&mut self) {
        // SAFETY: no function is left, and after the wait none is running.
        self.context.clean_up(|api| unsafe {
            between_captures(|| (api.cuCtxSynchronize)());
            (api.cuModuleUnload)(self.raw.0)
        });
    }
}

impl Function {
    /// The name that it was found by.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// A number that no other loaded kernel has.
    pub fn id(&self) -> u64 {
        self.raw().addr() as u64
    }

    /// Lets launches ask for this much dynamic shared memory, in place of the usual 48 KiB.
    pub fn allow_shared_bytes(&self, bytes: u32) -> Result<()> {
        let (context, limit) =
            (self.context(), cu::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
        let (api, cards) = (context.enter()?, context.architecture());
        let status = if context.acts_as().is_some() && bytes > cards.shared_bytes {
            cu::CUDA_ERROR_INVALID_VALUE
        } else {
            let bytes = i32::try_from(bytes).unwrap_or(i32::MAX);
            // SAFETY: the module is loaded.
            unsafe { (api.cuFuncSetAttribute)(self.raw(), limit, bytes) }
        };
        if status != cu::CUDA_SUCCESS {
            let (name, most) = (self.name(), cards.shared_bytes);
            let detail = format!(
                "{name} asks for {bytes} bytes of shared memory, and this card gives a block {most}"
            );
            return Err(api.error("cuFuncSetAttribute", status, &detail));
        }
        Ok(())
    }

    /// The same kernel, launched so that all its blocks run at once and can wait for one another.
    #[doc(hidden)]
    pub fn cooperative(&self) -> Self {
        self.with(cu::CU_LAUNCH_ATTRIBUTE_COOPERATIVE)
    }

    /// The same kernel, started before the one ahead of it has quite ended, where card and driver can.
    /// From `sm_90` on, this kernel must run `griddepcontrol.wait` before it touches memory or ends.
    #[doc(hidden)]
    pub fn early(&self) -> Self {
        let context = self.context();
        match context.architecture().starts_kernels_early(context.driver_version()) {
            true => self.with(cu::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION),
            false => self.clone(),
        }
    }

    fn with(&self, id: cu::CUlaunchAttributeID) -> Self {
        let (mut found, mut attribute) =
            (Found::clone(&self.0), cu::CUlaunchAttribute { id, ..Default::default() });
        // Every switch is an `int` at the start of the union.
        attribute.value.cooperative = 1;
        found.switches.push(Switch(attribute));
        Self(Arc::new(found))
    }

    pub(crate) fn switches(&self) -> &[Switch] {
        &self.0.switches
    }

    pub(crate) fn context(&self) -> &Context {
        &self.0.module.0.context
    }

    pub(crate) fn raw(&self) -> cu::CUfunction {
        self.0.raw.0
    }
}

/// Whether an ELF64 file ends before its program and section tables, which come last in a cubin.
fn is_truncated_elf(image: &[u8]) -> bool {
    let field = |at: usize, bytes: usize| {
        Some(
            image.get(at..at + bytes)?.iter().rfold(0, |value, &byte| value << 8 | u64::from(byte)),
        )
    };
    let holds_table = |offset_at, entry_size_at, count_at| {
        let end =
            field(offset_at, 8)?.checked_add(field(entry_size_at, 2)? * field(count_at, 2)?)?;
        (end <= image.len() as u64).then_some(())
    };
    image.starts_with(b"\x7fELF") && holds_table(32, 54, 56).and(holds_table(40, 58, 60)).is_none()
}
