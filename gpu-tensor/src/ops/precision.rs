//! Where mixed precision rounds to `bf16`, and where it widens again.

use std::borrow::{Borrow, Cow};
use std::sync::Arc;

use crate::autograd::{Op, Saved};
use crate::base::{DType, Layout, Precision, Result, scope};
use crate::tensor::{Storage, Tensor};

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

/// An input that was saved for a gradient which reads it as some type.
///
/// Rounding a weight at every use would cost a recurrent cell more than its products do. So while
/// this lives, all products share one `bf16` copy of the weight, which can be evicted.
pub(super) struct SavedFactor {
    pub saved: Saved,
    _copy: Option<Arc<Storage>>,
}

impl SavedFactor {
    pub fn new(op: &Op, index: usize, input: &Tensor, dtype: DType) -> Result<Self> {
        let _copy = input.rounded_weight(dtype)?.map(|copy| copy.storage);
        Ok(Self { saved: op.save_input(index, input), _copy })
    }
}

impl Borrow<Saved> for SavedFactor {
    fn borrow(&self) -> &Saved {
        &self.saved
    }
}

impl Tensor {
    /// These floats as a product would read them now: rounded to `bf16` under [`Precision::Bf16`], and
    /// else as they are. Several products that read the result share one copy, and one gradient.
    #[track_caller]
    pub fn autocast(&self) -> Result<Self> {
        self.to_dtype(if self.dtype() == DType::F32 { factor_type(&[self]) } else { self.dtype() })
    }

    /// `bf16` as `f32`, for an op that must not round on the way. Other types stay as they are.
    #[track_caller]
    pub(crate) fn widened(&self) -> Result<Self> {
        self.to_dtype(self.dtype().widened())
    }

    /// The `bf16` that this was widened from, if it is not stored yet: for a kernel that gives the same bits
    /// from either.
    pub(super) fn unwidened(self) -> Self {
        let original = self.device().engine().before_widening(self.storage.value);
        original.map_or(self.clone(), |value| {
            Self::adopt(self.device(), value, DType::Bf16, self.layout.clone())
        })
    }

    /// The values for a kernel to read as `dtype`. What is broadcast stays so.
    ///
    /// An op saves the original and converts it again for its gradient, since a saved copy would
    /// add to the bytes of an input that is held anyway.
    #[inline]
    pub(super) fn read_as(&self, dtype: DType) -> Result<Cow<'_, Self>> {
        if self.dtype() == dtype {
            Ok(Cow::Borrowed(self))
        } else {
            self.converted(dtype).map(Cow::Owned)
        }
    }

    fn converted(&self, dtype: DType) -> Result<Self> {
        if let Some(rounded) = self.rounded_weight(dtype)? {
            return Ok(rounded);
        }
        let mut distinct = self.layout.clone();
        for (size, &stride) in distinct.shape.iter_mut().zip(self.strides()) {
            if stride == 0 {
                *size = 1.min(*size);
            }
        }
        self.with_layout(distinct).to_dtype(dtype)?.expand(self.shape())
    }

    /// If this is all of a parameter's present value, and is to be rounded to `dtype`, the same
    /// view of a copy that is shared while anything holds it.
    fn rounded_weight(&self, dtype: DType) -> Result<Option<Self>> {
        let rounds = (self.dtype(), dtype) == (DType::F32, DType::Bf16);
        let owner = self.storage.owner.get().filter(|_| rounds).and_then(|owner| owner.upgrade());
        let Some(owner) = owner else { return Ok(None) };
        let mut state = owner.state();
        let (len, present) = (state.value.len(), state.version);
        if !Arc::ptr_eq(&state.value.storage, &self.storage) || self.layout.distinct_len() < len {
            return Ok(None);
        }
        let (copy, version) = &state.rounded;
        let storage = match (*version == present).then(|| copy.upgrade()).flatten() {
            Some(storage) => storage,
            None => self.with_layout(Layout::line(len)).to_dtype(dtype)?.storage,
        };
        state.rounded = (Arc::downgrade(&storage), present);
        Ok(Some(Self::new(storage, self.layout.clone())))
    }
}
