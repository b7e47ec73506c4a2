//! The layouts that recipes read and write, each stored once.
//!
//! A graph repeats a few layouts thousands of times. Naming them by number makes a recipe a third
//! of the size, and keeping recipes costs mostly the cache that they take.

use std::ops::Index;

use indexmap::IndexMap;
use rustc_hash::FxBuildHasher;

use super::Engine;
use crate::base::Layout;

/// So many layouts take too little of the host's memory to pay for a sweep over every recipe.
const FEW: usize = 4096;

/// Valid in a recipe, or until the next [`Engine::sweep_layouts`].
#[derive(Clone, Copy)]
pub(crate) struct LayoutId(u32);

#[derive(Default)]
pub(super) struct Layouts {
    /// Each with its [`Layout::distinct_len`].
    all: IndexMap<Layout, usize, FxBuildHasher>,
    /// How many outlived the last sweep.
    survivors: usize,
}

impl Layouts {
    pub fn intern(&mut self, layout: &Layout) -> LayoutId {
        let known = self.all.get_index_of(layout);
        let add = || self.all.insert_full(layout.clone(), layout.distinct_len()).0;
        LayoutId(known.unwrap_or_else(add) as u32)
    }

    pub fn distinct_len(&self, id: LayoutId) -> usize {
        self.all[id.0 as usize]
    }
}

impl Index<LayoutId> for Layouts {
    type Output = Layout;

    fn index(&self, id: LayoutId) -> &Layout {
        self.all.as_slice().get_index(id.0 as usize).expect("a sweep renumbers every recipe").0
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
    fn a_step_that_repeats_stores_no_layout_again() -> Result<()> {
        let device = Device::cpu().open()?;
        let line = Tensor::from_slice(&[0f32; FEW], &[FEW], &device)?;
        let mut counts = [0; 2];
        for count in &mut counts {
            for part in 0..1000 {
                drop(line.narrow(0, part * part % 997, 1 + part % 7)?.exp()?);
            }
            *count = device.engine().layouts.all.len();
        }
        assert_eq!(counts[0], counts[1]);
        Ok(())
    }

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
