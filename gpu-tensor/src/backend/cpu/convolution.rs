//! How much the CPU unfolds at a time.

use crate::backend::convolution::{Convolution, Needs};
use crate::backend::unfolded;

/// Enough to share among threads, and little enough to stay in the last cache.
const SCRATCH_BYTES: usize = 8 << 20;

pub(crate) fn needs(convolution: &Convolution) -> Needs {
    let scratch_bytes = SCRATCH_BYTES.min(unfolded::most_scratch(convolution));
    Needs {
        scratch_bytes: scratch_bytes.max(unfolded::least_scratch(convolution)),
        takes_bias: false,
    }
}
