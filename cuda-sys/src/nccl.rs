//! Collectives across processes with NCCL, one process for each GPU.
//!
//! One rank makes a [`UniqueId`] and hands it to the others. Each then [joins](Nccl::join), and
//! all queue the same collectives in the same order.

use std::ffi::c_void;
use std::path::{Path, PathBuf};
use std::ptr::{null_mut, without_provenance_mut};
use std::time::{Duration, Instant};

use crate::error::ensure;
use crate::library::{Shared, call, text};
use crate::sys::driver::CUDA_ERROR_NOT_READY;
use crate::sys::nccl::{self as sys, Api};
use crate::{DevicePtr, Element, Error, Result, Stream, search};

/// The version that the bindings follow.
const OLDEST: (u32, u32, u32) = (2, 18, 0);
const POLL_EVERY: Duration = Duration::from_micros(50);

/// One installed copy of NCCL.
#[derive(Clone, Debug)]
pub struct Nccl {
    api: Api,
    path: PathBuf,
    version: (u32, u32, u32),
}

/// What the ranks of one group share. It is good for as long as the process that made it lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct UniqueId(pub [u8; 128]);

/// How the ranks' elements are combined.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reduction {
    /// Their sum.
    Sum,
    /// Their sum, divided by the number of ranks.
    Mean,
    /// The largest.
    Max,
}

/// One rank's place in a group. Dropping it [aborts](Communicator::abort), which waits for no peer.
#[derive(Debug)]
pub struct Communicator {
    api: Api,
    stream: Stream,
    /// Null once it has ended.
    raw: Shared<sys::ncclComm_t>,
    rank: usize,
    ranks: usize,
}

impl Nccl {
    /// Loads the first copy that is new enough. It needs neither a GPU nor a driver.
    pub fn load() -> Result<Self> {
        search::find("NCCL", &["libnccl.so.2".into()], |library| {
            let (api, mut number) = (Api::load(library)?, 0);
            // SAFETY: the result goes to a local.
            unsafe { call!(api, ncclGetVersion(&mut number)) }?;
            let number = number as u32;
            let version = (number / 10_000, number / 100 % 100, number % 100);
            if version < OLDEST {
                let (major, minor, _) = OLDEST;
                return Err(Error::Unsupported(format!("it is older than {major}.{minor}")));
            }
            Ok(Self { api, path: library.path_of("ncclGetVersion"), version })
        })
    }

    /// The major, minor and patch version.
    pub fn version(&self) -> (u32, u32, u32) {
        self.version
    }

    /// The library's file.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Starts a group. NCCL listens for its ranks on an interface that `NCCL_SOCKET_IFNAME` can name.
    pub fn unique_id(&self) -> Result<UniqueId> {
        let mut id = sys::ncclUniqueId::default();
        // SAFETY: the result goes to a local.
        unsafe { call!(self.api, ncclGetUniqueId(&mut id)) }?;
        Ok(UniqueId(id.internal.map(|byte| byte.to_ne_bytes()[0])))
    }

    /// Joins a group as `rank` of `ranks`, with collectives queued on `stream`.
    ///
    /// It waits for all the ranks with no time limit, and so may the first collective, which
    /// connects them. NCCL allocates device memory of its own in both.
    pub fn join(
        &self,
        stream: &Stream,
        id: UniqueId,
        rank: usize,
        ranks: usize,
    ) -> Result<Communicator> {
        ensure!(rank < ranks && i32::try_from(ranks).is_ok(), "there is no rank {rank} of {ranks}");
        let (id, mut raw) =
            (sys::ncclUniqueId { internal: id.0.map(|byte| byte as _) }, null_mut());
        stream.context().make_current()?;
        // SAFETY: the result goes to a local.
        unsafe { call!(self.api, ncclCommInitRank(&mut raw, ranks as i32, id, rank as i32)) }
            .map_err(|error| stream.explain(error))?;
        Ok(Communicator { api: self.api, stream: stream.clone(), raw: Shared(raw), rank, ranks })
    }
}

impl Communicator {
    /// This process's number, from 0.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// How many there are.
    pub fn ranks(&self) -> usize {
        self.ranks
    }

    /// Queues the replacement of `count` elements, on every rank, by their reduction over all.
    ///
    /// # Safety
    /// `data` must be valid for them until the work is done.
    pub unsafe fn all_reduce(
        &mut self,
        data: DevicePtr,
        count: usize,
        element: Element,
        reduction: Reduction,
    ) -> Result<()> {
        let kind = match element {
            Element::F32 => sys::ncclFloat32,
            Element::F64 => sys::ncclFloat64,
            Element::Bf16 => sys::ncclBfloat16,
            Element::F16 => sys::ncclFloat16,
        };
        let op = match reduction {
            Reduction::Sum => sys::ncclSum,
            Reduction::Mean => sys::ncclAvg,
            Reduction::Max => sys::ncclMax,
        };
        let (data, stream) = self.prepare(data, element.bytes())?;
        // SAFETY: the caller's promise, and the communicator and its stream are alive.
        unsafe { call!(self.api, ncclAllReduce(data, data, count, kind, op, self.raw.0, stream)) }
            .map_err(|error| self.stream.explain(error))
    }

    /// Queues a copy of `bytes` bytes from the rank `root` to all the others.
    ///
    /// # Safety
    /// `data` must be valid for them until the work is done.
    pub unsafe fn broadcast(&mut self, data: DevicePtr, bytes: usize, root: usize) -> Result<()> {
        ensure!(root < self.ranks, "there is no rank {root} of {}", self.ranks);
        let ((data, stream), kind, root) = (self.prepare(data, 1)?, sys::ncclUint8, root as i32);
        // SAFETY: the caller's promise, and the communicator and its stream are alive.
        unsafe { call!(self.api, ncclBroadcast(data, data, bytes, kind, root, self.raw.0, stream)) }
            .map_err(|error| self.stream.explain(error))
    }

    fn prepare(
        &self,
        data: DevicePtr,
        alignment: usize,
    ) -> Result<(*mut c_void, sys::cudaStream_t)> {
        let is_aligned = data != 0 && data.is_multiple_of(alignment as u64);
        ensure!(is_aligned, "{data:#x} is not the address of elements of {alignment} bytes");
        self.stream.enter()?;
        Ok((without_provenance_mut(data as usize), self.stream.raw().cast()))
    }

    /// Reports a failure in the background, such as a lost connection. After one, only abort.
    pub fn check(&mut self) -> Result<()> {
        let mut status = sys::ncclSuccess;
        // SAFETY: the communicator is alive, and the result goes to a local.
        unsafe { call!(self.api, ncclCommGetAsyncError(self.raw.0, &mut status)) }?;
        self.api.check("a collective of NCCL", status)
    }

    /// Waits for the stream, for `limit` at most. [`Stream::synchronize`] would wait for ever if a
    /// peer has died. After an error, abort: that is what frees the stream.
    pub fn wait(&mut self, limit: Duration) -> Result<()> {
        let (driver, start) = (self.stream.enter()?, Instant::now());
        loop {
            // SAFETY: the stream is alive.
            let status = unsafe { (driver.cuStreamQuery)(self.stream.raw()) };
            self.check()?;
            if status != CUDA_ERROR_NOT_READY {
                return driver.check("cuStreamQuery", status);
            }
            if start.elapsed() >= limit {
                return Err(Error::TimedOut(limit));
            }
            std::thread::sleep(POLL_EVERY);
        }
    }

    /// Leaves the group once this rank's collectives are done.
    pub fn close(mut self) -> Result<()> {
        self.end("ncclCommDestroy", self.api.ncclCommDestroy)
    }

    /// Leaves the group now, and stops the collectives that are under way.
    pub fn abort(mut self) -> Result<()> {
        self.end("ncclCommAbort", self.api.ncclCommAbort)
    }

    fn end(
        &mut self,
        name: &'static str,
        function: unsafe extern "C" fn(sys::ncclComm_t) -> sys::ncclResult_t,
    ) -> Result<()> {
        let raw = std::mem::replace(&mut self.raw.0, null_mut());
        if raw.is_null() {
            return Ok(());
        }
        // Even in a lost context, so that the peers see this rank go.
        let _ = self.stream.context().make_current();
        // SAFETY: the communicator is alive, and is not used again.
        self.api.check(name, unsafe { function(raw) })
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        let _ = self.end("ncclCommAbort", self.api.ncclCommAbort);
    }
}

impl Api {
    fn check(&self, call: &'static str, status: sys::ncclResult_t) -> Result<()> {
        if status == sys::ncclSuccess {
            return Ok(());
        }
        // SAFETY: both return static strings, and the second ignores its argument.
        let parts = unsafe {
            [text((self.ncclGetErrorString)(status)), text((self.ncclGetLastError)(null_mut()))]
        };
        let parts: Vec<_> = parts.into_iter().flatten().filter(|part| !part.is_empty()).collect();
        Err(Error::Library { call, code: status.0, message: parts.join(": ") })
    }
}
