//! The debug mode. No sanitizer sees inside an arena, so it keeps watch itself.
//!
//! A span is then `[guard][the bytes asked for][guard, through the rounding and beyond]`.

use super::Heap;
use crate::layout::Id;
use crate::{ALIGNMENT, Error, Overrun, Result};

/// The least guard on each side of a block.
pub const WIDTH: usize = ALIGNMENT;

/// Fills fresh and freed bytes. It reads as NaN in every float type.
pub const POISON: u8 = 0xFF;

/// Fills guards. It differs from the poison, so that a stray copy of poison shows too, and it
/// reads as a huge negative number.
const GUARD: u8 = 0xF5;

/// A kernel that overruns does so at every step. The first few cases tell the story.
const FREED_OVERRUNS_KEPT: usize = 16;

impl Heap {
    #[cold]
    pub(super) fn write_guards(&mut self, id: Id, len: usize) -> Result<()> {
        let offset = self.layout[id].offset;
        self.backing.fill(offset, self.layout.size(id), GUARD)?;
        self.backing.fill(offset + WIDTH, len, POISON)
    }

    /// Checks and poisons a block that is being freed. This runs in `Drop`, which has no one to
    /// tell of a device fault: the next call that can fail will meet it.
    #[cold]
    pub(super) fn retire_guards(&mut self, id: Id) {
        if self.freed_overruns.len() < FREED_OVERRUNS_KEPT
            && let Ok(Some(overrun)) = self.overrun(id)
        {
            self.freed_overruns.push(Overrun { freed: true, ..overrun });
        }
        let _ = self.backing.fill(self.layout[id].offset, self.layout.size(id), POISON);
    }

    fn overrun(&self, id: Id) -> Result<Option<Overrun>> {
        let record = self.records[id as usize].filter(|_| self.backing.stores_bytes());
        let Some(record) = record else { return Ok(None) };
        let (span, len) = (self.layout[id], self.len(id, record));
        let (mut before, mut after) = ([0; WIDTH], [0; ALIGNMENT + WIDTH]);
        let after = &mut after[..self.layout.size(id) - WIDTH - len];
        self.backing.read(span.offset, &mut before)?;
        self.backing.read(span.offset + WIDTH + len, after)?;

        let changed = |&byte: &u8| byte != GUARD;
        let past = after.iter().position(changed).map(|at| (len + at) as isize);
        let ahead = before.iter().rposition(changed).map(|at| at as isize - WIDTH as isize);
        Ok(past.or(ahead).map(|offset| Overrun { tag: record.tag(), len, offset, freed: false }))
    }

    pub fn check_guards(&self) -> Result<()> {
        if self.guard == 0 {
            return Err(Error::NoGuards { arena: self.name.clone() });
        }
        let mut overruns = self.freed_overruns.clone();
        for id in 0..self.records.len() {
            overruns.extend(self.overrun(id as Id)?);
        }
        if overruns.is_empty() {
            return Ok(());
        }
        Err(Error::GuardsOverwritten { arena: self.name.clone(), overruns })
    }
}
