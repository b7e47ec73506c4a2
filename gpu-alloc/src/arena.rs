//! The arena's public face.

use crate::heap::Heap;
use crate::{ALIGNMENT, Block, Builder, ByteSize, Event, Holder, Pin, Result, Stats, Tag};
use parking_lot::{ReentrantMutex, ReentrantMutexGuard};
use std::{cell::RefCell, fmt, sync::Arc};

/// A range of memory that hands out [`Block`]s and moves them to keep its free bytes usable.
///
/// Clones share one arena. Its memory is given back when the last clone, block and pin is gone.
#[derive(Clone)]
pub struct Arena {
    /// Reentrant, so that a thread with a [`Hold`] can still drop blocks and ask questions.
    heap: Arc<ReentrantMutex<RefCell<Heap>>>,
}

impl Arena {
    /// Starts on an arena's settings.
    pub fn builder() -> Builder {
        Builder::default()
    }

    pub(crate) fn new(heap: Heap) -> Self {
        Self { heap: Arc::new(ReentrantMutex::new(RefCell::new(heap))) }
    }

    #[inline]
    pub(crate) fn with<T>(&self, work: impl FnOnce(&mut Heap) -> T) -> T {
        work(&mut self.heap.lock().borrow_mut())
    }

    /// What a request counts against the budget: `bytes` rounded up to 256, saturating.
    #[inline]
    pub const fn charge(bytes: usize) -> usize {
        match bytes.checked_next_multiple_of(ALIGNMENT) {
            Some(rounded) => rounded,
            None => usize::MAX,
        }
    }

    /// A block of `bytes` bytes, which may be 0, with unspecified contents.
    ///
    /// It succeeds whenever `bytes` is at most [`available`](Self::available), unless pins or
    /// other processes are in the way. Other blocks may move to make room.
    #[inline]
    pub fn allocate(&self, bytes: usize, tag: Tag) -> Result<Block> {
        let id = self.with(|heap| heap.allocate(bytes, tag))?;
        Ok(Block::new(self.clone(), id, bytes))
    }

    /// Keeps every block in place, so that addresses can be handed to a kernel.
    ///
    /// Other threads wait to use the arena until the guard drops. This thread may go on using
    /// it, but to its requests every block is pinned, so allocate first.
    #[inline]
    pub fn hold(&self) -> Hold<'_> {
        let heap = self.heap.lock();
        heap.borrow_mut().holds += 1;
        Hold { arena: self, heap, strangers: RefCell::default() }
    }

    /// The largest request that fits now: the limit less the live bytes.
    #[inline]
    pub fn available(&self) -> usize {
        self.with(|heap| heap.available())
    }

    /// What errors call this arena.
    pub fn name(&self) -> String {
        self.with(|heap| heap.name.clone())
    }

    /// The totals.
    pub fn stats(&self) -> Stats {
        self.with(|heap| heap.stats)
    }

    /// Starts both peaks again from the present values.
    pub fn reset_peak(&self) {
        self.with(|Heap { stats, .. }| {
            (stats.peak_live, stats.peak_reserved) = (stats.live, stats.reserved);
        });
    }

    /// Who holds the live bytes, largest first. This visits every block.
    pub fn holders(&self) -> Vec<Holder> {
        self.with(|heap| heap.holders())
    }

    /// The [event log](Builder::event_log), oldest first.
    pub fn events(&self) -> Vec<Event> {
        self.with(|heap| heap.log.to_vec())
    }

    /// Empties the event log, and returns what it held.
    pub fn take_events(&self) -> Vec<Event> {
        self.with(|heap| heap.log.take())
    }

    /// Starts a new event log of `capacity` events, or with 0 ends it. It opens with the budget
    /// and an [`Event::Allocated`] for each live block, so it tells the whole state by itself.
    pub fn restart_event_log(&self, capacity: usize) {
        self.with(|heap| heap.restart_log(capacity));
    }

    /// Slides the blocks together, as far as pins allow, and leaves them there if it can. Called
    /// when only long-lived blocks are left, it lets a loop get the same addresses every time.
    pub fn pack(&self) -> Result<()> {
        self.with(Heap::pack)
    }

    /// Packs the blocks and gives back every page that they do not need, as far as pins allow.
    /// On a GPU this waits for the stream.
    pub fn trim(&self) -> Result<()> {
        self.with(Heap::trim)
    }

    /// Changes the budget, and gives back the memory beyond it. If the live blocks do not fit in
    /// the new budget, the old one stands.
    pub fn set_budget(&self, budget: Option<ByteSize>) -> Result<()> {
        self.with(|heap| heap.set_budget(budget.map(|budget| budget.0)))
    }

    /// Reports the blocks, live or already freed, whose [guard bytes](Builder::guard_bytes) were
    /// overwritten. On an arena without guards it fails, so that no test passes by mistake.
    pub fn check_guards(&self) -> Result<()> {
        self.with(|heap| heap.check_guards())
    }

    /// Lets `after` more requests through and fails the next one, once, as out of memory.
    /// `Some(0)` fails the very next request, and `None` calls the failure off.
    pub fn fail_allocation(&self, after: Option<u64>) {
        self.with(|heap| heap.fail_after = after);
    }
}

impl fmt::Debug for Arena {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Arena").field("name", &self.name()).field("stats", &self.stats()).finish()
    }
}

/// Keeps an arena's blocks in place while it lives. See [`Arena::hold`].
///
/// On a GPU it need only last until the work is queued on the arena's stream, since moves queue
/// behind that work.
#[must_use = "addresses are valid only while the hold lives"]
pub struct Hold<'a> {
    arena: &'a Arena,
    heap: ReentrantMutexGuard<'a, RefCell<Heap>>,
    /// Pins on the blocks of other arenas.
    strangers: RefCell<Vec<Pin>>,
}

impl Hold<'_> {
    /// Where a block lies: a host pointer, a device pointer, or on a dry run an offset. It is a
    /// multiple of 256. A block of another arena is pinned for as long as this hold lives.
    #[inline]
    pub fn address(&self, block: &Block) -> u64 {
        if Arc::ptr_eq(&self.arena.heap, &block.arena().heap) {
            return self.heap.borrow().address(block.id());
        }
        let pin = block.pin();
        let address = pin.address();
        self.strangers.borrow_mut().push(pin);
        address
    }
}

impl Drop for Hold<'_> {
    #[inline]
    fn drop(&mut self) {
        self.heap.borrow_mut().holds -= 1;
    }
}

impl fmt::Debug for Hold<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Hold").field(self.arena).finish()
    }
}
