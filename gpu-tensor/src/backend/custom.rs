//! What a user's own kernel is handed, on the CPU and on CUDA.

use super::Operand;
use super::cpu::CpuCall;
use super::cuda::CudaCall;
use crate::device::reentry::confine;
use crate::error::{Error, Result};

pub(crate) type CpuBody = dyn Fn(&mut CpuCall<'_>) -> Result<()> + Send;
pub(crate) type CudaBody = dyn Fn(&mut CudaCall<'_>) -> Result<()> + Send;

/// One run of a user's kernel. Every operand is contiguous, and any may be empty.
pub(crate) struct Custom<'a> {
    pub tag: gpu_alloc::Tag,
    pub cpu: Option<&'a CpuBody>,
    pub cuda: Option<&'a CudaBody>,
    pub inputs: &'a [Operand],
    pub outputs: &'a [Operand],
    pub scratch: &'a Operand,
}

impl Custom<'_> {
    /// It names the call that made the kernel, even when some later op is rebuilding its result.
    pub fn error(&self, reason: String) -> Error {
        Error::Invalid { op: self.tag.label, site: self.tag.site, reason }
    }

    /// `role` is what the operands are to the user.
    pub fn nth<'a>(&self, role: &str, all: &'a [Operand], index: usize) -> Result<&'a Operand> {
        let missing = || self.error(format!("there is no {role} {index}, as it has {}", all.len()));
        all.get(index).ok_or_else(missing)
    }

    /// Runs the body for the back end `kind`, so that nothing it does can harm the device.
    pub fn run<Call>(
        &self,
        kind: &str,
        body: Option<&(impl Fn(&mut Call) -> Result<()> + ?Sized)>,
        call: &mut Call,
    ) -> Result<()> {
        let body = body.ok_or_else(|| self.error(format!("it has no {kind} body")))?;
        confine(|| body(call)).map_err(|what| self.error(format!("its {kind} body {what}")))?
    }
}
