//! Handles to an arena's bytes.

use crate::{Arena, Error, Result, Tag, layout::Id};
use std::fmt;

/// The owner of some bytes in an arena. Dropping it, on any thread, frees them.
///
/// The bytes may move, so their address comes from [`Arena::hold`] or [`Block::pin`].
pub struct Block {
    arena: Arena,
    id: Id,
    len: usize,
}

impl Block {
    #[inline]
    pub(crate) fn new(arena: Arena, id: Id, len: usize) -> Self {
        Self { arena, id, len }
    }

    #[inline]
    pub(crate) fn id(&self) -> Id {
        self.id
    }

    /// The arena that the block lies in.
    #[inline]
    pub fn arena(&self) -> &Arena {
        &self.arena
    }

    /// The bytes that were asked for.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the block has no bytes.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The block's purpose and call site.
    pub fn tag(&self) -> Tag {
        self.arena.with(|heap| heap.tag(self.id))
    }

    /// Changes what reports say of the block.
    pub fn retag(&self, tag: Tag) {
        self.arena.with(|heap| heap.retag(self.id, tag));
    }

    /// Drops the block, and tells the event log that it went to make room.
    pub fn evict(self) {
        self.arena.with(|heap| heap.log_eviction(self.id, self.len));
    }

    /// Keeps the block at one address, and its bytes live, until the guard drops.
    ///
    /// A pinned block can split the free memory, so that a request fails though it fits.
    pub fn pin(&self) -> Pin {
        let address = self.arena.with(|heap| {
            heap.pin(self.id);
            heap.address(self.id)
        });
        Pin { arena: self.arena.clone(), id: self.id, address }
    }

    /// Whether it has a [`Pin`], and so would keep its bytes if it were dropped.
    pub fn is_pinned(&self) -> bool {
        self.arena.with(|heap| heap.is_pinned(self.id))
    }

    /// Copies `bytes` into the block at `offset`. On a GPU this waits for the stream.
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.check_range(offset, bytes.len())?;
        self.arena.with(|heap| heap.write(self.id, offset, bytes))
    }

    /// Fills `bytes` from the block at `offset`. On a GPU this waits for the stream, and on a dry
    /// run it gives zeros.
    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        self.check_range(offset, bytes.len())?;
        self.arena.with(|heap| heap.read(self.id, offset, bytes))
    }

    fn check_range(&self, offset: usize, bytes: usize) -> Result<()> {
        match offset.checked_add(bytes) {
            Some(end) if end <= self.len => Ok(()),
            _ => Err(Error::OutOfBounds { offset, bytes, len: self.len }),
        }
    }
}

impl Drop for Block {
    #[inline]
    fn drop(&mut self) {
        self.arena.with(|heap| heap.release(self.id, self.len));
    }
}

impl fmt::Debug for Block {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Block").field("len", &self.len).field("tag", &self.tag()).finish()
    }
}

/// Keeps one block in place, even past the drop of its [`Block`]. See [`Block::pin`].
///
/// On a GPU the block is at its address in the order of the arena's stream. Work on another
/// stream must first wait for that one, and must finish before the pin drops.
#[must_use = "the address is valid only while the pin lives"]
pub struct Pin {
    arena: Arena,
    id: Id,
    address: u64,
}

impl Pin {
    /// A host pointer, a device pointer, or on a dry run an offset. It is a multiple of 256.
    pub fn address(&self) -> u64 {
        self.address
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        self.arena.with(|heap| heap.unpin(self.id));
    }
}

impl fmt::Debug for Pin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Pin({:#x})", self.address)
    }
}
