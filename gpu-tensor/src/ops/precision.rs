//! Where mixed precision rounds to `bf16`, and where it widens again.

use crate::device::Precision;
use crate::dtype::DType;
use crate::error::Result;
use crate::scope;
use crate::tensor::Tensor;

/// The type that a product or a convolution made now reads its factors in. They must widen alike.
pub(super) fn factor_type(factors: &[&Tensor]) -> DType {
    let wide = factors[0].dtype().widened();
    let rounds = factors[0].device().precision() == Precision::Bf16
        || factors.iter().any(|factor| factor.dtype() == DType::Bf16);
    if rounds && wide == DType::F32 && !scope::current().full_precision {
        DType::Bf16
    } else {
        wide
    }
}

impl Tensor {
    /// `bf16` as `f32`, for an op that must not round on the way. Other types stay as they are.
    #[track_caller]
    pub(super) fn widened(&self) -> Result<Self> {
        self.to_dtype(self.dtype().widened())
    }

    /// The values for a kernel to read as `dtype`, with no gradient. What is broadcast stays so.
    ///
    /// An op saves the original and converts it again for its gradient, since a saved copy would
    /// add to the bytes of a weight or an input that is held anyway.
    pub(super) fn read_as(&self, dtype: DType) -> Result<Self> {
        if self.dtype() == dtype {
            return Ok(self.untracked());
        }
        let mut distinct = self.layout.clone();
        for (size, &stride) in distinct.shape.iter_mut().zip(self.strides()) {
            if stride == 0 {
                *size = 1.min(*size);
            }
        }
        self.with_layout(distinct).to_dtype(dtype)?.expand(self.shape())
    }
}
