//! The back end that computes nothing, so that a program's memory can be known without a GPU.

use super::{Backend, Counters, Fault, Hardware, Map, Matmul, Reduce, Transfer};
use crate::base::Result;

#[derive(Default)]
pub(crate) struct DryRun {
    counters: Counters,
}

impl Backend for DryRun {
    fn map(&mut self, _: &Map<'_>) -> Result<()> {
        self.counters.count_launch()
    }

    fn reduce(&mut self, _: &Reduce<'_>) -> Result<()> {
        self.counters.count_launch()
    }

    fn matmul(&mut self, _: &Matmul<'_>) -> Result<()> {
        self.counters.count_launch()
    }

    fn hardware(&mut self) -> Hardware<'_> {
        Hardware::None(&mut self.counters)
    }

    fn upload(&mut self, _address: u64, _bytes: &[u8]) -> Result<()> {
        Ok(())
    }

    fn download(&mut self, _address: u64, bytes: &mut [u8]) -> Result<()> {
        bytes.fill(0);
        Ok(())
    }

    fn transfer(&mut self, _: Transfer) -> Result<()> {
        Ok(())
    }

    fn wait(&mut self) -> Result<Option<Fault>> {
        Ok(None)
    }

    fn counters(&self) -> Counters {
        self.counters
    }
}
