//! Views of part of a tensor.

use std::ops::{Bound, RangeBounds};

use crate::autograd::Op;
use crate::base::{DType, Layout, Result, ensure, scope};
use crate::engine::Output;
use crate::primitives::region::AddToView;
use crate::tensor::{Tensor, launch_in_place};

const NAME: &str = "add_to_slice";

/// `len` indices of one axis, from `start`, `step` apart.
#[derive(Clone, Copy)]
struct Slice {
    axis: usize,
    start: usize,
    len: usize,
    step: usize,
    /// Whether the axis, which has one index left, is removed.
    squeezes: bool,
}

impl Slice {
    fn of(self, layout: &Layout) -> Layout {
        match self.squeezes {
            true => layout.select(self.axis, self.start),
            false => layout.slice(self.axis, self.start, self.len, self.step),
        }
    }
}

impl Tensor {
    /// `len` indices of `axis`, from `start`.
    #[track_caller]
    pub fn narrow(&self, axis: isize, start: usize, len: usize) -> Result<Self> {
        let _scope = scope::composite("narrow");
        self.slice(axis, start..start.saturating_add(len), 1)
    }

    /// Every `step`-th index of `axis` in `range`, which must lie within the axis.
    #[track_caller]
    pub fn slice(&self, axis: isize, range: impl RangeBounds<usize>, step: usize) -> Result<Self> {
        let name = scope::tag("slice").label;
        let index = self.axis(name, axis)?;
        let size = self.shape()[index];
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&before) => before.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&last) => last.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => size,
        };
        ensure!(
            start <= end && end <= size,
            name,
            "{start}..{end} is out of range for axis {axis} of {:?}",
            self.shape()
        );
        ensure!(step > 0, name, "the step must be 1 or more");
        self.sliced(Slice {
            axis: index,
            start,
            len: (end - start).div_ceil(step),
            step,
            squeezes: false,
        })
    }

    /// One index of `axis`, which is removed. A negative index counts from the end.
    #[track_caller]
    pub fn select(&self, axis: isize, index: isize) -> Result<Self> {
        let name = "select";
        let _scope = scope::composite(name);
        let removed = self.axis(name, axis)?;
        let size = self.shape()[removed];
        let start = if index < 0 { size.wrapping_add_signed(index) } else { index as usize };
        ensure!(
            start < size,
            name,
            "index {index} is out of range for axis {axis} of {:?}",
            self.shape()
        );
        self.sliced(Slice { axis: removed, start, len: 1, step: 1, squeezes: true })
    }

    /// Consecutive parts of `axis` with these sizes, which must add up to it.
    #[track_caller]
    pub fn split(&self, sizes: &[usize], axis: isize) -> Result<Vec<Self>> {
        let name = "split";
        let _scope = scope::composite(name);
        let total = sizes.iter().try_fold(0usize, |total, &size| total.checked_add(size));
        let whole = total == Some(self.shape()[self.axis(name, axis)?]);
        ensure!(whole, name, "{sizes:?} do not add up to axis {axis} of {:?}", self.shape());
        let starts = sizes.iter().scan(0, |end, &size| Some(std::mem::replace(end, *end + size)));
        starts.zip(sizes).map(|(start, &size)| self.narrow(axis, start, size)).collect()
    }

    /// At most `count` parts of `axis`, all of one size but the last, which may be smaller.
    #[track_caller]
    pub fn chunk(&self, count: usize, axis: isize) -> Result<Vec<Self>> {
        let name = "chunk";
        let _scope = scope::composite(name);
        ensure!(count > 0, name, "the count must be 1 or more");
        let total = self.shape()[self.axis(name, axis)?];
        let size = total.div_ceil(count).max(1);
        (0..total.max(1))
            .step_by(size)
            .map(|start| self.narrow(axis, start, size.min(total - start)))
            .collect()
    }

    /// Each index of `axis` in turn, with that axis removed.
    #[track_caller]
    pub fn unbind(&self, axis: isize) -> Result<Vec<Self>> {
        let _scope = scope::composite("unbind");
        (0..self.shape()[self.axis("unbind", axis)?])
            .map(|index| self.select(axis, index as isize))
            .collect()
    }

    /// This with `part` added to the entries of `axis` from `start` on. If nothing else holds this tensor,
    /// that is done in its own memory and takes time only for the part, which suits a cache.
    #[track_caller]
    pub fn add_at(self, axis: isize, start: usize, part: &Self) -> Result<Self> {
        let name = "add_at";
        let _scope = scope::composite(name);
        let index = self.axis(name, axis)?;
        let len = part.shape().get(index).copied().unwrap_or(0);
        let slice = Slice { axis: index, start, len, step: 1, squeezes: false };
        let fits = start.saturating_add(len) <= self.shape()[index]
            && *slice.of(&self.layout).shape == *part.shape();
        ensure!(
            fits,
            name,
            "{:?} does not fit in {:?} from {start} along axis {axis}",
            part.shape(),
            self.shape()
        );
        let (dtype, other) = (self.dtype(), part.dtype());
        ensure!(dtype == other && dtype != DType::Bool, name, "{other} cannot be added to {dtype}");
        self.add_to_slice(slice, part)
    }

    #[track_caller]
    fn sliced(&self, slice: Slice) -> Result<Self> {
        if slice.len == self.shape()[slice.axis] {
            return if slice.squeezes {
                self.squeeze(slice.axis as isize)
            } else {
                Ok(self.unchanged())
            };
        }
        Op::new("slice", &[self])?.finish_view(self, slice.of(&self.layout), move |flow| {
            let gradient = flow.gradient()?;
            // A view that is made anew for each slice would get a whole gradient each time.
            let Some(base) = flow.base_of_view() else {
                let like = slice
                    .squeezes
                    .then(|| gradient.with_layout(gradient.layout.unsqueeze(slice.axis)));
                return flow.add_with(0, like.as_ref().unwrap_or(&gradient), |total| {
                    total.add_to_slice(slice, &gradient)
                });
            };
            flow.add_to_base(&base, &gradient, |total| {
                let output = Output { dtype: total.dtype(), layout: base.layout.clone() };
                launch_in_place(NAME, AddToView(base.part.clone()), total, &[&gradient], output)
            })
        })
    }

    /// This with `part` added to a slice of it, in place if this is its storage's last tensor.
    fn add_to_slice(self, slice: Slice, part: &Self) -> Result<Self> {
        let op = Op::new(NAME, &[&self, part])?;
        let dtype = self.dtype();
        let output =
            Output { dtype, layout: Layout::dense(self.shape(), &self.layout.memory_order()) };
        let add = AddToView(slice.of(&output.layout));
        op.finish(launch_in_place(NAME, add, self, &[part], output)?, move |flow| {
            let gradient = flow.gradient()?;
            flow.add(1, gradient.sliced(slice)?)?;
            flow.add(0, gradient)
        })
    }
}
