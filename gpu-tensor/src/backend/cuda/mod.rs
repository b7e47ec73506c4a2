//! The CUDA back end: kernels generated or written by hand, compiled by NVRTC, and cuBLASLt.

mod arguments;
mod codegen;
mod cudnn;
mod disk_cache;
mod elementwise;
mod few_rows;
mod kernels;
mod link;
mod matmul;
mod member;
mod queue;
#[cfg(test)]
mod tests;
mod thin_matmul;

use bytemuck::Pod;
use cuda_sys::{Architecture, Context, DeviceBuffer, Element, Stream};

use super::{
    Backend, Check, Counters, Fault, Hardware, Loops, Map, Matmul, RawTensor, Reduce, Rings,
    Transfer,
};
use crate::base::{DType, Layout, Result};
use arguments::Packed;
pub(crate) use arguments::{Divisor, IndexType, Reporter, Rows};
pub(crate) use codegen::device_function;
use cudnn::Cudnn;
use kernels::Kernels;
pub(crate) use kernels::Written;
use link::Link;
use matmul::Blas;
pub(crate) use member::Member;
pub(crate) use queue::Grid;
use queue::Queue;

pub(crate) const WARP: usize = 32;
/// What cuBLASLt and two-stage reductions work in. More would allow the library further kernels,
/// and come out of every budget. It is fixed, since their choices depend on it.
pub(crate) const WORKSPACE_BYTES: usize = 16 << 20;

/// A type of floats, as the libraries name it.
pub(crate) fn element(dtype: DType) -> Element {
    match dtype {
        DType::Bf16 => Element::Bf16,
        DType::F64 => Element::F64,
        _ => Element::F32,
    }
}

/// Whether a kernel can read a `[1, rows, columns]` factor four elements at a time `along` an axis.
fn lies_in_fours(factor: &RawTensor, along: usize) -> bool {
    let Layout { shape, strides, offset } = &factor.layout;
    strides[along] == 1 && (offset | shape[along] | strides[3 - along]).is_multiple_of(4)
}

pub(crate) struct Cuda {
    pub architecture: &'static Architecture,
    pub queue: Queue,
    pub kernels: Kernels,
    blas: Blas,
    cudnn: Cudnn,
    /// A `Fault`, as the kernels' prelude has it: three words.
    fault: DeviceBuffer,
    /// Zeros, 128 bytes for each multiprocessor, on which the blocks of a kernel wait for one another.
    pub counters: DeviceBuffer,
    pub workspace: u64,
    /// There is one if the device has a host budget.
    link: Option<Link>,
}

impl Cuda {
    /// Each library is loaded when it is first needed.
    pub fn new(ordinal: usize, replay: bool) -> Result<Self> {
        let context = Context::new(ordinal)?;
        let counter_bytes = 128 * context.multiprocessors() as usize;
        let cuda = Self {
            architecture: context.architecture(),
            queue: Queue::new(&context, replay)?,
            kernels: Kernels::new(&context),
            blas: Blas::default(),
            cudnn: Cudnn::NotLoaded,
            fault: DeviceBuffer::new(&context, size_of::<[i64; 3]>())?,
            counters: DeviceBuffer::new(&context, counter_bytes)?,
            workspace: 0,
            link: None,
        };
        cuda.clear_fault()?;
        // SAFETY: the buffer is this long.
        unsafe { cuda.stream().fill(cuda.counters.address(), 0, counter_bytes) }?;
        Ok(cuda)
    }

    /// Loads the libraries that nearly every program needs, to learn whether they are there.
    pub fn with_libraries(mut self) -> Result<Self> {
        self.kernels.load_compiler()?;
        self.blas.handle(self.queue.stream().context())?;
        Ok(self)
    }

    /// Readies it for transfers through `rings` at `address`, which `delays` seeds random pauses in.
    /// Returns the stream that the host's arena must wait for.
    pub fn open_link(&mut self, address: u64, rings: Rings, delays: Option<u64>) -> Result<Stream> {
        let mut link = Link::new(self.stream(), address, rings)?;
        if let Some(seed) = delays {
            link.delay(
                self.kernels.written::<u64>(Written::new(gpu_kernels::SPIN, "spin", DType::U8))?,
                seed,
            );
        }
        Ok(self.link.insert(link).all_streams())
    }

    pub fn stream(&self) -> &Stream {
        self.queue.stream()
    }

    pub fn card(&self) -> &str {
        self.stream().context().name()
    }

    fn clear_fault(&self) -> Result<()> {
        // SAFETY: the buffer is this long.
        Ok(unsafe { self.stream().fill(self.fault.address(), 0, size_of::<[i64; 3]>()) }?)
    }

    /// A tensor that starts this many bytes into the workspace.
    fn in_workspace(&self, start: usize, dtype: DType, layout: Layout) -> RawTensor {
        RawTensor { base: self.workspace + start as u64, dtype, layout }
    }

    pub fn reporter(&self, check: Check) -> Reporter {
        Reporter { fault: self.fault.address(), check: check.0.into() }
    }

    /// Queues a kernel, which is compiled on first use. That checks the size of `arguments`.
    ///
    /// # Safety
    /// `A` must mirror the kernel's `Arguments`. With them and `grid`, the kernel must stay within
    /// memory that the engine vouches for.
    pub unsafe fn launch<A: Pod>(
        &mut self,
        kernel: Written,
        grid: Grid,
        arguments: &A,
    ) -> Result<()> {
        let function = self.kernels.written::<A>(kernel)?;
        // SAFETY: the caller's promise.
        unsafe { self.queue.launch(function, grid, arguments::halves(arguments)) }
    }

    /// The same for a kernel whose parameter goes on with a `Loops`.
    ///
    /// # Safety
    /// As for [`Self::launch`], and the loops must have the kernel's depth and operands.
    pub unsafe fn launch_looping<A: Pod>(
        &mut self,
        kernel: Written,
        grid: Grid,
        arguments: &A,
        loops: &Loops,
    ) -> Result<()> {
        let mut packed = Packed::new(arguments);
        packed.loops(kernel.index_type(), loops);
        // SAFETY: the caller's promise.
        unsafe { self.queue.launch(self.kernels.written::<A>(kernel)?, grid, &packed) }
    }
}

impl Backend for Cuda {
    fn map(&mut self, map: &Map<'_>) -> Result<()> {
        self.launch_map(map)
    }

    fn load_map(&mut self, map: &Map<'_>) -> Result<()> {
        let variant = elementwise::map_variant(map, &elementwise::tiled_loops(map));
        self.kernels.generated(&map.program.code, variant).map(drop)
    }

    fn reduce(&mut self, reduce: &Reduce<'_>) -> Result<()> {
        self.launch_reduce(reduce)
    }

    fn matmul(&mut self, matmul: &Matmul<'_>) -> Result<()> {
        self.launch_matmul(matmul)
    }

    fn hardware(&mut self) -> Hardware<'_> {
        Hardware::Cuda(self)
    }

    fn upload(&mut self, address: u64, bytes: &[u8]) -> Result<()> {
        // SAFETY: the engine vouches for the range.
        Ok(unsafe { self.stream().upload(address, bytes) }?)
    }

    fn download(&mut self, address: u64, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: the engine vouches for the range.
        Ok(unsafe { self.stream().download(bytes, address) }?)
    }

    fn wait(&mut self) -> Result<Option<Fault>> {
        let mut words = [0i64; 3];
        self.download(self.fault.address(), bytemuck::bytes_of_mut(&mut words))?;
        self.queue.note_idle();
        let [check, value, bound] = words;
        if check == 0 {
            return Ok(None);
        }
        self.clear_fault()?;
        Ok(Some(Fault { check: Check(check as u32), value, bound }))
    }

    fn transfer(&mut self, transfer: Transfer) -> Result<()> {
        let link = self.link.as_mut().expect("a device with a host budget has a link");
        // SAFETY: the engine vouches for both blocks.
        Ok(unsafe { link.transfer(transfer) }?)
    }

    fn reach_host(&mut self, writes: bool) -> Result<()> {
        Ok(self.link.iter_mut().try_for_each(|link| link.reach_host(writes))?)
    }

    fn bind_workspace(&mut self, address: u64) {
        self.workspace = address;
    }

    fn share_stream(&mut self) -> Result<Option<Stream>> {
        self.queue.stop_replaying()?;
        Ok(Some(self.stream().clone()))
    }

    fn submit(&mut self) -> Result<()> {
        self.queue.submit()
    }

    fn card_used(&self) -> Option<usize> {
        self.stream().context().memory_info().ok().map(|info| info.total - info.free)
    }

    fn counters(&self) -> Counters {
        Counters { kernels_loaded: self.kernels.loaded(), ..self.queue.counters() }
    }
}
