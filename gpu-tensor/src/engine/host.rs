//! Copies to and from the host, and the bad data that is reported there.
//!
//! Waiting for a kernel to check its indices would stall every step. So a kernel only notes the
//! first bad one, as a *fault*, and the next read or wait turns that into an error.

use std::panic::Location;

use gpu_alloc::Tag;
use indexmap::{IndexMap, IndexSet};
use rustc_hash::FxBuildHasher;

use super::{Engine, ValueId};
use crate::backend::{Check, Fault};
use crate::base::{DType, Error, Result};
use crate::primitives::Checked;

type Site = &'static Location<'static>;

#[derive(Default)]
pub(super) struct HostLog {
    /// A [`Check`] is an index into this, plus one.
    checks: IndexSet<(Checked, &'static str, Site), FxBuildHasher>,
    /// Whether a kernel may have met a fault since the last wait.
    unchecked: bool,
    /// An [`Error::DeviceLost`], once parameters may be half written.
    lost: Option<Error>,
    reads: IndexMap<Site, u64, FxBuildHasher>,
}

impl Engine {
    /// A value, with one handle, that holds `bytes`.
    pub fn upload(&mut self, bytes: &[u8], dtype: DType, tag: Tag) -> Result<ValueId> {
        let id = self.add_value(dtype, bytes.len(), tag);
        let filled = self.settle(id).and_then(|()| {
            let room = self.allocate_anywhere(bytes.len(), tag)?;
            self.give_bytes(id, room);
            self.overwrite(id, bytes)
        });
        filled.map(|()| id).inspect_err(|_| self.release_handle(id))
    }

    /// Sets the bytes of a value that has them on one side only.
    pub(super) fn overwrite(&mut self, id: ValueId, bytes: &[u8]) -> Result<()> {
        let (hold, value) = (self.arena.hold(), &self.values[id]);
        match &value.block {
            _ if bytes.is_empty() => Ok(()),
            Some(block) => self.backend.upload(hold.address(block), bytes),
            None => Ok(value.nearest_block().write(0, bytes)?),
        }
    }

    /// Fills `bytes` from a value, starting `offset` bytes in.
    pub fn download(
        &mut self,
        id: ValueId,
        offset: usize,
        bytes: &mut [u8],
        site: Site,
    ) -> Result<()> {
        self.check_not_lost()?;
        *self.host.reads.entry(site).or_default() += 1;
        self.realize(id)?;
        let (hold, value) = (self.arena.hold(), &self.values[id]);
        match &value.block {
            _ if bytes.is_empty() => {}
            Some(block) => self.backend.download(hold.address(block) + offset as u64, bytes)?,
            None => value.nearest_block().read(offset, bytes)?,
        }
        drop(hold);
        self.wait_if_unchecked()
    }

    /// Keeps a value's block in place on the card. The caller keeps the value from being evicted.
    pub fn pin(&mut self, id: ValueId) -> Result<(gpu_alloc::Pin, Option<cuda_sys::Stream>)> {
        self.check_not_lost()?;
        self.realize(id)?;
        self.fetch(id)?;
        self.values[id].was_pinned = true;
        Ok((self.values[id].block_on_card().pin(), self.backend.share_stream()?))
    }

    /// [`Self::pin`] for another stream to write: it waits for the device, whose own stream stays unshared.
    pub fn pin_at_rest(&mut self, id: ValueId) -> Result<gpu_alloc::Pin> {
        self.realize(id)?;
        self.fetch(id)?;
        self.drop_second_copy(id);
        self.wait()?;
        Ok(self.values[id].block_on_card().pin())
    }

    /// The lines that have read values back, and how often.
    pub fn reads(&self) -> Vec<(Site, u64)> {
        self.host.reads.iter().map(|(&site, &count)| (site, count)).collect()
    }

    /// Makes every later read, wait and update fail with `error`.
    pub fn lose(&mut self, error: Error) {
        self.host.lost = Some(error);
    }

    pub(super) fn check_not_lost(&self) -> Result<()> {
        self.host.lost.clone().map_or(Ok(()), Err)
    }

    pub(super) fn register_check(&mut self, checked: Checked, tag: Tag) -> Check {
        self.host.unchecked = true;
        Check(self.host.checks.insert_full((checked, tag.label, tag.site)).0 as u32 + 1)
    }

    pub(super) fn wait_if_unchecked(&mut self) -> Result<()> {
        if self.host.unchecked { self.wait() } else { Ok(()) }
    }

    pub fn wait(&mut self) -> Result<()> {
        self.check_not_lost()?;
        let fault = self.backend.wait()?;
        self.host.unchecked = false;
        let Some(Fault { check, value, bound }) = fault else { return Ok(()) };
        let (checked, op, site) = self.host.checks[check.0 as usize - 1];
        Err(Error::BadData { op, site, reason: checked.complaint(value, bound) })
    }
}
