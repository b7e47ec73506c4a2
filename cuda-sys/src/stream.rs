//! An ordered queue of copies and kernels.

use std::ffi::c_void;
use std::fmt;
use std::ptr::null_mut;
use std::sync::Arc;

use crate::library::{Shared, call};
use crate::sys::driver as cu;
use crate::{Context, DevicePtr, Error, Function, Result};

/// A stream that does not wait for the default one. Clones share the queue.
///
/// Its unsafe methods take *valid* ranges: memory of the stream's card that stays allocated, and
/// that no other stream writes, until the queued work has run.
#[derive(Clone)]
pub struct Stream(Arc<Queue>, Option<Arc<Earlier>>);

type Earlier = dyn Fn() -> Result<()> + Send + Sync;

#[derive(Debug)]
struct Queue {
    context: Context,
    raw: Shared<cu::CUstream>,
}

/// The shape of a kernel launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct LaunchConfig {
    /// Blocks along x, y and z.
    pub grid: [u32; 3],
    /// Threads of a block along x, y and z.
    pub block: [u32; 3],
    /// Dynamic shared memory of a block. Over 48 KiB needs [`Function::allow_shared_bytes`].
    pub shared_bytes: u32,
}

impl Stream {
    /// Creates a stream on the context's card.
    pub fn new(context: &Context) -> Result<Self> {
        let mut raw = null_mut();
        // SAFETY: the result goes to a local.
        unsafe { call!(context.enter()?, cuStreamCreate(&mut raw, cu::CU_STREAM_NON_BLOCKING.0)) }?;
        Ok(Self(Arc::new(Queue { context: context.clone(), raw: Shared(raw) }), None))
    }

    /// The same queue, through a handle that calls `earlier` before each use. An owner that holds
    /// work back can so keep it ahead of what others queue.
    pub fn after(&self, earlier: impl Fn() -> Result<()> + Send + Sync + 'static) -> Self {
        let (before, queue) = (self.clone(), Arc::clone(&self.0));
        Self(queue, Some(Arc::new(move || before.catch_up().and_then(|()| earlier()))))
    }

    /// The context that the stream belongs to.
    pub fn context(&self) -> &Context {
        &self.0.context
    }

    /// The `CUstream`, for foreign code. It lives as long as any clone of this stream.
    pub fn as_raw(&self) -> *mut c_void {
        // A failure here comes back from the next call that can report one.
        let _ = self.catch_up();
        self.raw().cast()
    }

    /// Waits for all queued work, and reports any fault in it.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is alive.
        unsafe { call!(self.enter()?, cuStreamSynchronize(self.raw())) }
    }

    /// Queues a copy from the host. `src` may be reused on return.
    ///
    /// The driver takes a copy of ordinary memory at once. Page-locked memory it reads in place,
    /// when the stream gets there, so for that this waits.
    ///
    /// # Safety
    /// `dst` must be valid for `src.len()` bytes.
    pub unsafe fn upload(&self, dst: DevicePtr, src: &[u8]) -> Result<()> {
        if src.is_empty() {
            return Ok(());
        }
        let (api, host) = (self.enter()?, src.as_ptr().cast());
        let is_read_in_place = is_known_to_driver(api, host)?;
        // SAFETY: the caller vouches for `dst`, and `src` stays borrowed until it has been read.
        unsafe {
            call!(api, cuMemcpyHtoDAsync_v2(dst, host, src.len(), self.raw()))?;
            if is_read_in_place {
                call!(api, cuStreamSynchronize(self.raw()))?;
            }
        }
        Ok(())
    }

    /// Copies to the host after all queued work, and waits.
    ///
    /// # Safety
    /// `src` must be valid for `dst.len()` bytes.
    pub unsafe fn download(&self, dst: &mut [u8], src: DevicePtr) -> Result<()> {
        let (api, host) = (self.enter()?, dst.as_mut_ptr().cast());
        // SAFETY: the caller vouches for `src`. Nothing that can fail comes between the copy and
        // the wait, so `dst` stays borrowed until it has been written.
        unsafe {
            if !dst.is_empty() {
                call!(api, cuMemcpyDtoHAsync_v2(host, src, dst.len(), self.raw()))?;
            }
            call!(api, cuStreamSynchronize(self.raw()))
        }
    }

    /// Queues a copy within the card.
    ///
    /// # Safety
    /// Both ranges must be valid, and must not overlap.
    pub unsafe fn copy(&self, dst: DevicePtr, src: DevicePtr, bytes: usize) -> Result<()> {
        if bytes == 0 {
            return Ok(());
        }
        // SAFETY: the caller's promise.
        unsafe { call!(self.enter()?, cuMemcpyDtoDAsync_v2(dst, src, bytes, self.raw())) }
    }

    /// Queues the setting of each byte of a range.
    ///
    /// # Safety
    /// The range must be valid.
    pub unsafe fn fill(&self, dst: DevicePtr, byte: u8, bytes: usize) -> Result<()> {
        if bytes == 0 {
            return Ok(());
        }
        // SAFETY: the caller's promise.
        unsafe { call!(self.enter()?, cuMemsetD8Async(dst, byte, bytes, self.raw())) }
    }

    /// Queues a kernel. The arguments are copied before it returns.
    ///
    /// # Safety
    /// `args` must hold one pointer for each of the kernel's parameters, to a value of its type,
    /// and all memory that the kernel touches must be valid.
    #[inline]
    pub unsafe fn launch(
        &self,
        function: &Function,
        config: LaunchConfig,
        args: &[*const c_void],
    ) -> Result<()> {
        self.context().require_same("the kernel", function.context())?;
        let api = self.enter()?;
        let launch = cu::CUlaunchConfig {
            gridDimX: config.grid[0],
            gridDimY: config.grid[1],
            gridDimZ: config.grid[2],
            blockDimX: config.block[0],
            blockDimY: config.block[1],
            blockDimZ: config.block[2],
            sharedMemBytes: config.shared_bytes,
            hStream: self.raw(),
            numAttrs: function.switches().len() as u32,
            attrs: function.switches().as_ptr().cast_mut().cast(),
        };
        let args = if args.is_empty() { null_mut() } else { args.as_ptr().cast_mut().cast() };
        // SAFETY: the caller's promise. The driver only reads through `args` and `attrs`.
        let status = unsafe { (api.cuLaunchKernelEx)(&launch, function.raw(), args, null_mut()) };
        if status != cu::CUDA_SUCCESS {
            let detail = format!("launching {} with {config:?}", function.name());
            // Programs match on the name of the plain call.
            return Err(api.error("cuLaunchKernel", status, &detail));
        }
        Ok(())
    }

    /// Allocates from the driver's own stream-ordered pool.
    ///
    /// # Safety
    /// Only work queued after this call may use the memory.
    pub unsafe fn allocate_async(&self, bytes: usize) -> Result<DevicePtr> {
        let mut ptr = 0;
        // SAFETY: the result goes to a local.
        unsafe { call!(self.enter()?, cuMemAllocAsync(&mut ptr, bytes, self.raw())) }?;
        Ok(ptr)
    }

    /// Returns memory to the driver's pool, after the work queued so far.
    ///
    /// # Safety
    /// `ptr` must come from [`allocate_async`](Self::allocate_async), and not be used again.
    pub unsafe fn free_async(&self, ptr: DevicePtr) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { call!(self.enter()?, cuMemFreeAsync(ptr, self.raw())) }
    }

    /// Swaps a library's vague failure for the lost context behind it, if that is the cause.
    #[cold]
    pub(crate) fn explain(&self, error: Error) -> Error {
        // SAFETY: the stream is alive.
        let state = unsafe { call!(self.context().api(), cuStreamQuery(self.raw())) };
        state.err().filter(Error::is_sticky).unwrap_or(error)
    }

    fn catch_up(&self) -> Result<()> {
        self.1.as_ref().map_or(Ok(()), |earlier| earlier())
    }

    /// Gets ready to queue work, and gives the functions to do it with.
    #[inline]
    pub(crate) fn enter(&self) -> Result<&'static cu::Api> {
        self.catch_up()?;
        self.context().enter()
    }

    pub(crate) fn raw(&self) -> cu::CUstream {
        self.0.raw.0
    }
}

/// Whether the driver allocated or registered this host memory, as page-locked or managed.
fn is_known_to_driver(api: &cu::Api, host: *const c_void) -> Result<bool> {
    let (mut wanted, mut memory_type) = (cu::CU_POINTER_ATTRIBUTE_MEMORY_TYPE, 0u32);
    let mut result = (&raw mut memory_type).cast();
    // SAFETY: the one result goes to a local of its size. Any other memory has the type 0.
    unsafe { call!(api, cuPointerGetAttributes(1, &mut wanted, &mut result, host as DevicePtr)) }?;
    Ok(memory_type != 0)
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        // SAFETY: this is the last owner. The driver lets queued work finish.
        self.context.clean_up(|api| unsafe { (api.cuStreamDestroy_v2)(self.raw.0) });
    }
}
