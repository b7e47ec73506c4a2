//! Finding a value to evict without looking at them all.

use crate::backend::philox;
use crate::engine::{Engine, ValueId};

/// How many values of each size class one survey scores.
const SAMPLES: usize = 32;
/// A survey serves for one eviction, and one more for each this many candidates, up to a limit.
const CANDIDATES_PER_REUSE: usize = 32;
const MAX_REUSES: usize = 7;
/// How many times the best score another can have, and still be evicted with no new survey.
const SHORTLISTED: f64 = 2.0;

/// The values that have both bytes and a recipe.
#[derive(Default)]
pub(super) struct Candidates {
    /// By the logarithm of their size, so that many small values cannot hide a few large ones.
    classes: Vec<Vec<ValueId>>,
    /// The best of the last survey, with their scores then, best last.
    shortlist: Vec<(f64, ValueId)>,
    surveys: u64,
    pub bytes: usize,
}

fn size_class(bytes: usize) -> usize {
    bytes.max(1).ilog2() as usize / 2
}

impl Engine {
    pub(super) fn list(&mut self, id: ValueId) {
        let value = &mut self.values[id];
        if value.recipe.is_some() && value.bytes > 0 {
            let (classes, class) = (&mut self.eviction.candidates.classes, size_class(value.bytes));
            classes.resize_with(classes.len().max(class + 1), Vec::new);
            value.usage.place = Some(classes[class].len() as u32);
            classes[class].push(id);
            self.eviction.candidates.bytes += value.bytes;
        }
    }

    pub(super) fn unlist(&mut self, id: ValueId) {
        let value = &mut self.values[id];
        let Some(place) = value.usage.place.take() else { return };
        self.eviction.candidates.bytes -= value.bytes;
        let class = &mut self.eviction.candidates.classes[size_class(value.bytes)];
        class.swap_remove(place as usize);
        if let Some(&moved) = class.get(place as usize) {
            self.values[moved].usage.place = Some(place);
        }
    }

    fn is_evictable(&self, id: ValueId) -> bool {
        self.values.get(id).is_some_and(|value| value.usage.place.is_some() && value.locks == 0)
    }

    pub(super) fn choose_victim(&mut self) -> Option<ValueId> {
        self.renew_components();
        while let Some((score, id)) = self.eviction.candidates.shortlist.pop() {
            // Evicting a neighbour, or using it since, makes it dearer.
            if self.is_evictable(id) && self.score(id, score).is_some() {
                return Some(id);
            }
        }
        self.survey();
        self.eviction.candidates.shortlist.pop().map(|(_, id)| id)
    }

    fn survey(&mut self) {
        let mut scored = std::mem::take(&mut self.eviction.candidates.shortlist);
        let Candidates { classes, surveys, .. } = &self.eviction.candidates;
        let sampled = classes.iter().rev().flat_map(|class| {
            let start = philox::bits(class.len() as u64, 0, *surveys)[0] as u32 as usize;
            let count = class.len().min(SAMPLES);
            (0..count).map(move |index| class[(start + index * class.len() / count) % class.len()])
        });
        let mut best = f64::INFINITY;
        let mut score = |id: ValueId| {
            let score = self.is_evictable(id).then(|| self.score(id, SHORTLISTED * best))??;
            best = best.min(score);
            Some((score, id))
        };
        scored.extend(sampled.filter_map(&mut score));
        if scored.is_empty() {
            // A sample can be all locked while others remain.
            scored.extend(classes.iter().flatten().copied().filter_map(score));
        }
        scored.sort_by(|a, b| a.0.total_cmp(&b.0));
        if let Some(&(_, id)) = scored.first() {
            let reuses = classes[size_class(self.values[id].bytes)].len() / CANDIDATES_PER_REUSE;
            scored.truncate(1 + reuses.min(MAX_REUSES));
            scored.retain(|&(score, _)| score <= SHORTLISTED * best);
            scored.reverse();
        }
        self.eviction.candidates.shortlist = scored;
        self.eviction.candidates.surveys += 1;
    }
}
