//! Host memory that a card can reach by itself.

use std::ffi::c_void;
use std::ops::Range;
use std::ptr::with_exposed_provenance_mut;

use crate::library::call;
use crate::sys::driver as cu;
use crate::{Context, DevicePtr, Error, Result, Stream};

/// `CU_MEMHOSTREGISTER_DEVICEMAP`, which is a macro and so has no binding.
const MAPPED: u32 = 2;

/// The start of a range of host memory, locked in place. Kernels can use it at its own address, and
/// copies to and from it do not hold up the caller.
#[derive(Debug)]
pub struct PageLocked {
    context: Context,
    /// Adjacent, and in order.
    pieces: Vec<Range<u64>>,
    start: u64,
}

impl PageLocked {
    /// The driver refuses a copy that spans two of its locks. So memory is locked in pieces that end at
    /// multiples of this, and copies are cut there.
    pub const PIECE: usize = 32 << 20;

    /// Locks nothing yet. It grows most cheaply if `start` is a multiple of [`Self::PIECE`].
    pub fn new(context: &Context, start: u64) -> Result<Self> {
        if context.attribute(cu::CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM)? == 0
        {
            let card = context.name();
            return Err(Error::Unsupported(format!(
                "{card} cannot use the host's memory in place under this driver"
            )));
        }
        Ok(Self { context: context.clone(), pieces: Vec::new(), start })
    }

    /// Locks the first `bytes`, and no more. After an error, some of what it was to add may be missing,
    /// and so may the last piece if that was not whole.
    ///
    /// # Safety
    /// Those bytes must be whole pages that stay mapped and writable while they are locked. No queued work
    /// may use what is given up, nor a last piece that is not whole.
    pub unsafe fn resize(&mut self, bytes: usize) -> Result<()> {
        let (api, end) = (self.context.enter()?, self.start + bytes as u64);
        while let Some(last) =
            self.pieces.last().filter(|&last| pieces(last.start..end).next().as_ref() != Some(last))
        {
            // SAFETY: it was locked here, and the caller vouches that it is idle.
            unsafe { call!(api, cuMemHostUnregister(pointer(last.start))) }?;
            self.pieces.pop();
        }
        for piece in pieces(self.pieces.last().map_or(self.start, |last| last.end)..end) {
            // SAFETY: the caller's promise.
            unsafe {
                call!(api, cuMemHostRegister_v2(pointer(piece.start), length(&piece), MAPPED))
            }?;
            self.pieces.push(piece);
        }
        Ok(())
    }
}

impl Drop for PageLocked {
    fn drop(&mut self) {
        for piece in &self.pieces {
            // SAFETY: it was locked here, and the driver waits for work that is under way.
            self.context.clean_up(|api| unsafe { (api.cuMemHostUnregister)(pointer(piece.start)) });
        }
    }
}

impl Stream {
    /// Queues a copy from [`PageLocked`] memory, which is read when the stream gets there.
    ///
    /// # Safety
    /// Both ranges must be valid.
    pub unsafe fn upload_locked(&self, dst: DevicePtr, src: u64, bytes: usize) -> Result<()> {
        pieces(src..src + bytes as u64).try_for_each(|piece| {
            let (dst, host) = (dst + (piece.start - src), pointer(piece.start));
            // SAFETY: the caller's promise.
            unsafe {
                call!(self.enter()?, cuMemcpyHtoDAsync_v2(dst, host, length(&piece), self.raw()))
            }
        })
    }

    /// Queues a copy to [`PageLocked`] memory.
    ///
    /// # Safety
    /// Both ranges must be valid.
    pub unsafe fn download_locked(&self, dst: u64, src: DevicePtr, bytes: usize) -> Result<()> {
        pieces(dst..dst + bytes as u64).try_for_each(|piece| {
            let (host, src) = (pointer(piece.start), src + (piece.start - dst));
            // SAFETY: the caller's promise.
            unsafe {
                call!(self.enter()?, cuMemcpyDtoHAsync_v2(host, src, length(&piece), self.raw()))
            }
        })
    }
}

fn pieces(mut rest: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    std::iter::from_fn(move || {
        let end = (rest.start + 1).next_multiple_of(PageLocked::PIECE as u64).min(rest.end);
        (!rest.is_empty()).then(|| std::mem::replace(&mut rest.start, end)..end)
    })
}

fn pointer(address: u64) -> *mut c_void {
    with_exposed_provenance_mut(address as usize)
}

fn length(piece: &Range<u64>) -> usize {
    (piece.end - piece.start) as usize
}
