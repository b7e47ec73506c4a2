//! Transfers between the two arenas, beside the kernels.
//!
//! A copy on the main stream would stop the kernels, and one on another stream could not follow the
//! arena's moves. So each direction has a stream of its own, which copies between the host and a fixed
//! ring of slots, and the main stream copies between the slots and the arena. The processor runs ahead of
//! the card, so an upload starts as soon as a slot is free, long before its reader.
//!
//! A download follows all earlier work, since the main stream fills its slots and has emptied those of
//! every earlier upload. So only what reads the host's memory, or writes it in place, must be made to wait.

use std::collections::VecDeque;
use std::ops::Range;

use cuda_sys::{Context, Event, Function, LaunchConfig, Result, Stream};

use crate::backend::{Direction, Rings, Transfer};

/// An upload waits for those of these that it overlaps, and for all that are older.
const DOWNLOADS_REMEMBERED: usize = 64;

pub(super) struct Link {
    main: Lane,
    up: Ring,
    down: Ring,
    slot_bytes: usize,
    /// What the latest downloads write, each with its end. The oldest is first.
    downloads: VecDeque<(Range<u64>, Event)>,
    /// Whether the main stream has yet to wait for the latest of them.
    is_downloading: bool,
    /// Whether a kernel has written the host's memory since the last upload.
    was_written_in_place: bool,
    marker: Event,
}

/// A stream, which a test can hold up at random.
struct Lane {
    stream: Stream,
    delays: Option<(Function, u64)>,
}

struct Ring {
    lane: Lane,
    /// In the order in which they will be used, after the first.
    slots: VecDeque<Slot>,
}

struct Slot {
    address: u64,
    filled: Event,
    emptied: Event,
}

impl Lane {
    /// The stream, for work that must follow `event`.
    fn after(&mut self, event: &Event) -> Result<&Stream> {
        event.hold_back(&self.stream)?;
        if let Some((spin, state)) = &mut self.delays {
            *state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            // Up to half a million cycles, and mostly far fewer.
            let cycles = 1u64 << ((*state >> 32) % 20);
            let config = LaunchConfig { grid: [1; 3], block: [1; 3], shared_bytes: 0 };
            // SAFETY: the kernel takes this one word, and touches no memory.
            unsafe { self.stream.launch(spin, config, &[(&raw const cycles).cast()]) }?;
        }
        Ok(&self.stream)
    }
}

impl Ring {
    fn new(context: &Context, addresses: impl Iterator<Item = u64>) -> Result<Self> {
        let slot = |address| {
            Ok(Slot {
                address,
                filled: Event::untimed(context)?,
                emptied: Event::untimed(context)?,
            })
        };
        let lane = Lane { stream: Stream::new(context)?, delays: None };
        Ok(Self { lane, slots: addresses.map(slot).collect::<Result<_>>()? })
    }
}

impl Link {
    /// The rings lie at `address` for as long as the link lives.
    pub fn new(main: &Stream, address: u64, rings: Rings) -> Result<Self> {
        let (context, slot_bytes, [up, down]) = (main.context(), rings.slot_bytes(), Rings::SLOTS);
        let ring = |slots: Range<usize>| {
            Ring::new(context, slots.map(|slot| address + (slot * slot_bytes) as u64))
        };
        let unused = |_| Ok((0..0, Event::untimed(context)?));
        Ok(Self {
            main: Lane { stream: main.clone(), delays: None },
            up: ring(0..up)?,
            down: ring(up..up + down)?,
            slot_bytes,
            downloads: (0..DOWNLOADS_REMEMBERED).map(unused).collect::<Result<_>>()?,
            is_downloading: false,
            was_written_in_place: false,
            marker: Event::untimed(context)?,
        })
    }

    /// Runs `spin` for a random time before each copy.
    pub fn delay(&mut self, spin: &Function, seed: u64) {
        for (number, lane) in (0..).zip([&mut self.main, &mut self.up.lane, &mut self.down.lane]) {
            lane.delays = Some((spin.clone(), seed.wrapping_mul(3).wrapping_add(number)));
        }
    }

    /// A stream that is idle only when nothing uses the host's arena.
    pub fn all_streams(&self) -> Stream {
        let down = self.down.lane.stream.clone();
        self.main.stream.after(move || down.synchronize())
    }

    /// # Safety
    /// Both blocks must be live.
    pub unsafe fn transfer(&mut self, transfer: Transfer) -> Result<()> {
        let range = transfer.host..transfer.host + transfer.bytes as u64;
        if transfer.direction == Direction::ToCard {
            self.wait_for_writes(&range)?;
        }
        let copied = (0..transfer.bytes).step_by(self.slot_bytes).try_for_each(|offset| {
            let (card, host) = (transfer.card + offset as u64, transfer.host + offset as u64);
            let bytes = self.slot_bytes.min(transfer.bytes - offset);
            // SAFETY: the caller's promise.
            unsafe { self.through_slot(Transfer { card, host, bytes, ..transfer }) }
        });
        if transfer.direction == Direction::ToHost {
            self.is_downloading = true;
            let (written, end) = &mut self.downloads[0];
            end.hold_back(&self.up.lane.stream)?;
            end.record(&self.down.lane.stream)?;
            *written = range;
            self.downloads.rotate_left(1);
        }
        copied
    }

    fn wait_for_writes(&mut self, read: &Range<u64>) -> Result<()> {
        let up = &self.up.lane.stream;
        if self.was_written_in_place {
            self.marker.record(&self.main.stream)?;
            self.marker.hold_back(up)?;
            self.was_written_in_place = false;
        }
        let latest = self
            .downloads
            .iter()
            .rfind(|(written, _)| written.start < read.end && read.start < written.end);
        latest.map_or(Ok(()), |(_, end)| end.hold_back(up))
    }

    /// # Safety
    /// Both ranges must be live, and fit a slot.
    unsafe fn through_slot(
        &mut self,
        Transfer { direction, card, host, bytes }: Transfer,
    ) -> Result<()> {
        let Ring { lane, slots } =
            if direction == Direction::ToCard { &mut self.up } else { &mut self.down };
        slots.rotate_left(1);
        let (Slot { address, filled, emptied }, main) = (&slots[0], &mut self.main);
        // SAFETY: the caller's promise, and the events give the slot to one stream at a time.
        unsafe {
            match direction {
                Direction::ToCard => {
                    lane.after(emptied)?.upload_locked(*address, host, bytes)?;
                    filled.record(&lane.stream)?;
                    main.after(filled)?.copy(card, *address, bytes)?;
                    emptied.record(&main.stream)
                }
                Direction::ToHost => {
                    main.after(emptied)?.copy(*address, card, bytes)?;
                    filled.record(&main.stream)?;
                    lane.after(filled)?.download_locked(host, *address, bytes)?;
                    emptied.record(&lane.stream)
                }
            }
        }
    }

    /// Comes before a kernel that uses the host's arena in place.
    pub fn reach_host(&mut self, writes: bool) -> Result<()> {
        self.was_written_in_place |= writes;
        if self.is_downloading {
            self.marker.record(&self.down.lane.stream)?;
            self.main.after(&self.marker)?;
            self.is_downloading = false;
        }
        Ok(())
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        // The rings are freed next. A stream that fails has stopped for good.
        for lane in [&self.main, &self.up.lane, &self.down.lane] {
            let _ = lane.stream.synchronize();
        }
    }
}
