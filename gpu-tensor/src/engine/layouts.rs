//! The layouts that recipes read and write, mostly stored once.
//!
//! A graph repeats a few layouts thousands of times. Naming them by number makes a recipe a third
//! of the size, and keeping recipes costs mostly the cache that they take.

use std::hash::BuildHasher;
use std::ops::Index;

use rustc_hash::FxBuildHasher;

use super::Engine;
use crate::base::Layout;

/// So many layouts take too little of the host's memory to pay for a sweep over every recipe.
const FEW: usize = 4096;
const SLOTS: usize = 4096;

/// Valid in a recipe, or until the next [`Engine::sweep_layouts`].
#[derive(Clone, Copy)]
pub(crate) struct LayoutId(u32);

pub(super) struct Layouts {
    /// Each with its [`Layout::distinct_len`].
    all: Vec<(Layout, usize)>,
    /// The latest with each hash. Storing one twice does no harm, so a look-up tries nothing else.
    latest: Box<[u32; SLOTS]>,
    /// How many outlived the last sweep.
    survivors: usize,
}

impl Default for Layouts {
    fn default() -> Self {
        Self { all: Vec::new(), latest: Box::new([0; _]), survivors: 0 }
    }
}

impl Layouts {
    pub fn intern(&mut self, layout: &Layout) -> LayoutId {
        let latest = &mut self.latest[FxBuildHasher.hash_one(layout) as usize % SLOTS];
        if self.all.get(*latest as usize).is_none_or(|(known, _)| known != layout) {
            *latest = self.all.len() as u32;
            self.all.push((layout.clone(), layout.distinct_len()));
        }
        LayoutId(*latest)
    }

    pub fn distinct_len(&self, id: LayoutId) -> usize {
        self.all[id.0 as usize].1
    }
}

impl Index<LayoutId> for Layouts {
    type Output = Layout;

    fn index(&self, id: LayoutId) -> &Layout {
        &self.all[id.0 as usize].0
    }
}

impl Engine {
    /// Forgets the layouts that no recipe has, once there are enough to pay for the search.
    pub(super) fn sweep_layouts(&mut self) {
        if self.layouts.all.len() > FEW + 2 * self.layouts.survivors + self.recipes.capacity() {
            let old = std::mem::take(&mut self.layouts);
            for recipe in self.recipes.values_mut() {
                let read = recipe.reads.iter_mut().map(|read| &mut read.layout);
                for id in read.chain(recipe.results.iter_mut().map(|result| &mut result.layout)) {
                    *id = self.layouts.intern(&old[*id]);
                }
            }
            self.layouts.survivors = self.layouts.all.len();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::FEW;
    use crate::{Device, Result, Tensor};

    #[test]
    fn ever_new_layouts_are_forgotten_and_old_recipes_still_run() -> Result<()> {
        let device = Device::cpu().open()?;
        let numbers: Vec<f32> = (0..4 * FEW).map(|number| number as f32).collect();
        let line = Tensor::from_slice(&numbers, &[numbers.len()], &device)?;
        drop(line.narrow(0, 9, 9)?.exp()?);
        let lazy = (line.narrow(0, 1, 6)?.reshape(&[2, 3])?.t()? * 2.0)?;
        for start in 0..numbers.len() {
            drop(line.narrow(0, start, 1)?.exp()?);
        }
        assert!(device.engine().layouts.all.len() < FEW + 100);
        assert_eq!(lazy.to_vec::<f32>()?, [2.0, 8.0, 4.0, 10.0, 6.0, 12.0]);
        Ok(())
    }
}
