//! Host memory that a GPU can reach, locked as it is needed.

use super::{Backing, Growth, Host, PAGE, Supply, machine};
use crate::{Cause, Result};
use cuda_sys::Stream;
use std::thread;

/// Locking brings pages in on one thread. Having several do that first is up to eight times as quick.
const TOUCHING_THREADS: usize = 8;
const SMALLEST_PAGE: usize = 4096;

pub struct PageLocked {
    /// Dropped before the memory that it locks.
    lock: cuda_sys::PageLocked,
    host: Host,
    /// The card may use the memory until this is idle, so the processor waits for it first.
    stream: Stream,
}

impl PageLocked {
    pub fn new(stream: &Stream) -> Result<Self> {
        let host = Host::aligned(cuda_sys::PageLocked::PIECE)?;
        let lock = cuda_sys::PageLocked::new(stream.context(), host.base())?;
        Ok(Self { lock, host, stream: stream.clone() })
    }

    fn at_rest(&mut self) -> Result<&mut Host> {
        self.stream.synchronize()?;
        Ok(&mut self.host)
    }

    fn touch_from(&self, offset: usize) {
        let (base, end) = (self.base() as usize, self.reserved());
        let share = (end - offset).div_ceil(TOUCHING_THREADS).next_multiple_of(PAGE);
        thread::scope(|scope| {
            for start in (offset..end).step_by(share) {
                let touch = move || {
                    for page in (start..end.min(start + share)).step_by(SMALLEST_PAGE) {
                        // SAFETY: the page is open, and holds no block yet.
                        unsafe {
                            std::ptr::with_exposed_provenance_mut::<u8>(base + page)
                                .write_volatile(0)
                        };
                    }
                };
                // What no thread has touched, locking does.
                let _ = thread::Builder::new().spawn_scoped(scope, touch);
            }
        });
    }
}

impl Backing for PageLocked {
    fn base(&self) -> u64 {
        self.host.base()
    }

    fn reserved(&self) -> usize {
        self.host.reserved()
    }

    fn supply(&self) -> Result<Supply> {
        let supply = machine::supply();
        Ok(Supply { usable: (supply.usable + self.reserved()) / PAGE * PAGE, ..supply })
    }

    fn grow(&mut self, bytes: usize, _may_move: bool) -> Result<Growth> {
        let before = self.reserved();
        // Locked pages cannot be swapped out, so taking too many would get some process killed.
        if bytes > self.supply()?.usable {
            return Ok(Growth::Refused(Cause::OtherProcesses));
        }
        if !before.is_multiple_of(cuda_sys::PageLocked::PIECE) {
            self.at_rest()?;
        }
        if let Growth::Refused(_) = self.host.grow(bytes, false)? {
            return Ok(Growth::Refused(Cause::Capacity));
        }
        self.touch_from(before);
        // SAFETY: the pages are open, and a last piece that is not whole is idle.
        match unsafe { self.lock.resize(bytes) } {
            Ok(()) => Ok(Growth::Granted),
            Err(error) if error.is_sticky() => Err(error.into()),
            Err(_) => self.shrink(before, 0).map(|()| Growth::Refused(Cause::LockRefused)),
        }
    }

    fn shrink(&mut self, bytes: usize, pinned: usize) -> Result<()> {
        self.at_rest()?;
        // SAFETY: the pages are open, and all of them idle.
        unsafe { self.lock.resize(bytes) }?;
        self.host.shrink(bytes, pinned)
    }

    fn copy(&mut self, from: usize, to: usize, bytes: usize) -> Result<()> {
        self.at_rest()?.copy(from, to, bytes)
    }

    fn fill(&mut self, offset: usize, bytes: usize, value: u8) -> Result<()> {
        self.at_rest()?.fill(offset, bytes, value)
    }

    fn write(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.at_rest()?.write(offset, bytes)
    }

    fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        self.stream.synchronize()?;
        self.host.read(offset, bytes)
    }
}

impl Drop for PageLocked {
    fn drop(&mut self) {
        // A stream that fails has stopped for good.
        let _ = self.stream.synchronize();
    }
}
