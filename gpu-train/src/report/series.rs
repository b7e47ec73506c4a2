//! A sequence of any length, kept at the resolution of a chart.

use serde::Serialize;

/// Even, so that the points pair up.
const MAX_POINTS: usize = 1024;

/// What can stand for itself and for the point after it.
pub trait Merge: Copy {
    fn merge(self, later: Self) -> Self;
}

/// Each point stands for `stride` pushes, which doubles whenever the points run out.
#[derive(Clone, Debug, Serialize)]
pub struct Series<T> {
    points: Vec<T>,
    stride: usize,
    pushes: usize,
}

impl<T> Default for Series<T> {
    fn default() -> Self {
        Self { points: Vec::new(), stride: 1, pushes: 0 }
    }
}

impl<T: Merge> Series<T> {
    pub fn push(&mut self, point: T) {
        if self.pushes == MAX_POINTS * self.stride {
            self.points = self.points.chunks(2).map(|pair| pair[0].merge(pair[1])).collect();
            self.stride *= 2;
        }
        match self.points.last_mut() {
            Some(last) if !self.pushes.is_multiple_of(self.stride) => *last = last.merge(point),
            _ => self.points.push(point),
        }
        self.pushes += 1;
    }
}
