//! No memory at all.

use super::{Backing, Growth, Supply};
use crate::Result;

/// 4 EiB: no limit in practice, and sums of a few sizes cannot overflow.
const CAPACITY: usize = 1 << (usize::BITS - 2);

#[derive(Default)]
pub struct DryRun {
    reserved: usize,
}

impl Backing for DryRun {
    fn base(&self) -> u64 {
        0
    }

    fn reserved(&self) -> usize {
        self.reserved
    }

    fn supply(&self) -> Result<Supply> {
        Ok(Supply { total: CAPACITY, alone: CAPACITY, usable: CAPACITY })
    }

    fn grow(&mut self, bytes: usize, _may_move: bool) -> Result<Growth> {
        self.reserved = bytes;
        Ok(Growth::Granted)
    }

    fn shrink(&mut self, bytes: usize, _pinned: usize) -> Result<()> {
        self.reserved = bytes;
        Ok(())
    }

    fn copy(&mut self, _from: usize, _to: usize, _bytes: usize) -> Result<()> {
        Ok(())
    }

    fn fill(&mut self, _offset: usize, _bytes: usize, _value: u8) -> Result<()> {
        Ok(())
    }

    fn write(&mut self, _offset: usize, _bytes: &[u8]) -> Result<()> {
        Ok(())
    }

    fn read(&self, _offset: usize, bytes: &mut [u8]) -> Result<()> {
        bytes.fill(0);
        Ok(())
    }

    fn stores_bytes(&self) -> bool {
        false
    }
}
