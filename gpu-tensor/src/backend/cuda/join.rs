//! Joining tensors, in one launch for all the parts that are plain runs of memory.

use smallvec::SmallVec;

use super::Cuda;
use super::arguments::Arguments;
use super::kernels::Written;
use super::queue::Grid;
use crate::backend::{Backend, Operand, places};
use crate::dtype::DType;
use crate::error::Result;

/// As in `join.cu`.
const THREADS: usize = 256;
const WORDS_PER_THREAD: usize = 4;
const MAX_RUNS: usize = 16;
const WORD_BYTES: usize = 16;

/// The source, the destination and the number of words, if both lie alike with no gaps.
fn as_run(part: &Operand, place: &Operand) -> Option<[u64; 3]> {
    let (len, size) = (part.layout.len(), part.dtype.size());
    let mut axes = part.layout.axes().zip(&place.layout.strides);
    let alike = axes.all(|((size, stride), &other)| size == 1 || stride == other);
    let whole_words =
        ((len | part.layout.offset | place.layout.offset) * size).is_multiple_of(WORD_BYTES);
    (len > 0 && alike && whole_words && place.layout.span() == len)
        .then(|| [part.address(), place.address(), (len * size / WORD_BYTES) as u64])
}

impl Cuda {
    pub(super) fn launch_join(
        &mut self,
        parts: &[Operand],
        axis: usize,
        whole: &Operand,
    ) -> Result<()> {
        let mut runs = SmallVec::<[_; MAX_RUNS]>::new();
        for (part, place) in places(parts, axis, whole) {
            match as_run(part, &place) {
                Some(run) => runs.push(run),
                None => <dyn Backend>::copy(self, part, &place)?,
            }
        }
        for runs in runs.chunks(MAX_RUNS) {
            let mut arguments = Arguments::default();
            let padded = runs.as_flattened().iter().copied().chain(std::iter::repeat(0));
            arguments.words(padded.take(3 * MAX_RUNS));
            let longest = runs.iter().map(|run| run[2] as usize).fold(0, usize::max);
            let blocks = [longest.div_ceil(THREADS * WORDS_PER_THREAD), runs.len()];
            let grid = Grid { blocks, threads: THREADS, shared_bytes: 0 };
            let kernel =
                self.kernels.written(Written::new(gpu_kernels::JOIN, "join", DType::U8))?;
            // SAFETY: these are the arguments of `join.cu`, and each run is a part and its place.
            unsafe { self.queue.launch(kernel, grid, &mut arguments) }?;
        }
        Ok(())
    }
}
