//! Host memory: an inaccessible mapping whose start is made readable and writable on demand.

use super::{Backing, Growth, PAGE, Supply, machine};
use crate::{Cause, Error, Result};
use std::{io, ptr, sync::Arc};

/// The most address space taken ahead of need. A process has room for a thousand such ranges.
const MOST_AHEAD: usize = 1 << (usize::BITS / 2 + 5);

/// Address space with no memory behind it until it is opened and touched.
struct Range {
    start: *mut u8,
    len: usize,
}

// SAFETY: a `Range` owns its mapping, and a mapping belongs to no thread.
unsafe impl Send for Range {}

impl Range {
    fn reserve(len: usize) -> io::Result<Self> {
        // SAFETY: without `MAP_FIXED` the system picks unused addresses.
        unsafe { map_inaccessible(ptr::null_mut(), len, 0) }.map(|start| Self { start, len })
    }

    /// The same, from a multiple of `alignment`.
    #[cfg(feature = "cuda")]
    fn reserve_aligned(len: usize, alignment: usize) -> io::Result<Self> {
        let mut range = Self::reserve(len + alignment)?;
        let skipped = range.start.addr().next_multiple_of(alignment) - range.start.addr();
        drop(Self { start: range.start, len: skipped });
        (range.start, range.len) = (range.start.wrapping_add(skipped), range.len - skipped);
        Ok(range)
    }

    /// Makes the first `bytes` accessible, if the system will promise the memory.
    fn open(&self, bytes: usize) -> bool {
        let (start, access) = (self.start.cast(), libc::PROT_READ | libc::PROT_WRITE);
        // SAFETY: the bytes lie in this mapping, and neither call changes their contents.
        bytes <= self.len
            && unsafe {
                // Large pages spare kernels most page faults and TLB misses. It is only a hint.
                #[cfg(target_os = "linux")]
                libc::madvise(start, bytes, libc::MADV_HUGEPAGE);
                libc::mprotect(start, bytes, access) == 0
            }
    }
}

impl Drop for Range {
    fn drop(&mut self) {
        // SAFETY: this is the mapping made by `reserve`, and its owner has no more use for it.
        unsafe { libc::munmap(self.start.cast(), self.len) };
    }
}

/// # Safety
/// With `MAP_FIXED`, the range must be the caller's and out of use.
unsafe fn map_inaccessible(start: *mut u8, len: usize, flags: i32) -> io::Result<*mut u8> {
    let flags = flags | libc::MAP_PRIVATE | libc::MAP_ANON | libc::MAP_NORESERVE;
    // SAFETY: the caller vouches for whatever this replaces.
    let start = unsafe { libc::mmap(start.cast(), len, libc::PROT_NONE, flags, -1, 0) };
    if start == libc::MAP_FAILED { Err(io::Error::last_os_error()) } else { Ok(start.cast()) }
}

/// Whether address space is rationed, as by `ulimit -v`.
fn address_space_is_limited() -> bool {
    let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
    // SAFETY: `limit` is valid for writing.
    unsafe { libc::getrlimit(libc::RLIMIT_AS, &mut limit) };
    limit.rlim_cur != libc::RLIM_INFINITY
}

fn system_error(action: &'static str) -> impl FnOnce(io::Error) -> Error {
    move |reason| Error::System { action, reason: Arc::new(reason) }
}

pub struct Host {
    range: Range,
    reserved: usize,
    /// Measured once: the system does not count pages that are opened but not yet touched, so a
    /// later figure would offer them twice.
    supply: Supply,
}

impl Host {
    /// Reserves addresses for all of the machine's memory. Where addresses are scarce it starts
    /// with one page, and moves to a larger range when it outgrows that.
    pub fn new() -> Result<Self> {
        let supply = machine::supply();
        let ahead = if address_space_is_limited() { PAGE } else { MOST_AHEAD };
        let range = Range::reserve(ahead.min(supply.total.next_multiple_of(PAGE)))
            .or_else(|_| Range::reserve(PAGE))
            .map_err(system_error("reserve address space for an arena"))?;
        Ok(Self { range, reserved: 0, supply })
    }

    /// Reserves addresses for all of the machine's memory, from a multiple of `alignment`.
    #[cfg(feature = "cuda")]
    pub fn aligned(alignment: usize) -> Result<Self> {
        let supply = machine::supply();
        let range = Range::reserve_aligned(supply.total.next_multiple_of(PAGE), alignment)
            .map_err(system_error("reserve address space for an arena"))?;
        Ok(Self { range, reserved: 0, supply })
    }

    fn relocate(&mut self, bytes: usize) -> bool {
        let range = Range::reserve(2 * bytes).or_else(|_| Range::reserve(bytes));
        let Some(range) = range.ok().filter(|range| range.open(bytes)) else { return false };
        // SAFETY: the mappings are distinct, and at least `reserved` bytes of each are open.
        unsafe { ptr::copy_nonoverlapping(self.range.start, range.start, self.reserved) };
        self.range = range;
        true
    }

    /// A pointer to `bytes` accessible bytes.
    fn at(&self, offset: usize, bytes: usize) -> *mut u8 {
        debug_assert!(offset + bytes <= self.reserved);
        self.range.start.wrapping_add(offset)
    }
}

impl Backing for Host {
    fn base(&self) -> u64 {
        self.range.start.expose_provenance() as u64
    }

    fn reserved(&self) -> usize {
        self.reserved
    }

    fn supply(&self) -> Result<Supply> {
        Ok(self.supply)
    }

    fn grow(&mut self, bytes: usize, may_move: bool) -> Result<Growth> {
        let fits = bytes <= self.range.len;
        if !fits && !may_move {
            return Ok(Growth::Refused(Cause::Pins));
        }
        let granted = if fits { self.range.open(bytes) } else { self.relocate(bytes) };
        if !granted {
            return Ok(Growth::Refused(Cause::Capacity));
        }
        self.reserved = bytes;
        Ok(Growth::Granted)
    }

    fn shrink(&mut self, bytes: usize, _pinned: usize) -> Result<()> {
        let excess = self.reserved - bytes;
        // SAFETY: the excess lies in this mapping and holds no block.
        unsafe { map_inaccessible(self.at(bytes, excess), excess, libc::MAP_FIXED) }
            .map_err(system_error("return memory to the system"))?;
        self.reserved = bytes;
        Ok(())
    }

    fn copy(&mut self, from: usize, to: usize, bytes: usize) -> Result<()> {
        // SAFETY: both ranges are accessible, and `copy` allows overlap.
        unsafe { ptr::copy(self.at(from, bytes), self.at(to, bytes), bytes) };
        Ok(())
    }

    fn fill(&mut self, offset: usize, bytes: usize, value: u8) -> Result<()> {
        // SAFETY: the range is accessible.
        unsafe { self.at(offset, bytes).write_bytes(value, bytes) };
        Ok(())
    }

    fn write(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        // SAFETY: the range is accessible, and as long as the slice.
        unsafe { ptr::copy(bytes.as_ptr(), self.at(offset, bytes.len()), bytes.len()) };
        Ok(())
    }

    fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: the range is accessible and as long as the slice. Mapped pages start as zeros,
        // so every byte is initialised.
        unsafe { ptr::copy(self.at(offset, bytes.len()), bytes.as_mut_ptr(), bytes.len()) };
        Ok(())
    }
}
