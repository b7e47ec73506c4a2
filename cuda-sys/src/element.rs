//! The number formats that the libraries compute on.

/// The type of the elements of a matrix or tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Element {
    /// IEEE single precision.
    F32,
    /// IEEE double precision.
    F64,
    /// bfloat16, accumulated in `f32`.
    Bf16,
    /// IEEE half precision, accumulated in `f32`.
    F16,
}

impl Element {
    /// The size of one element.
    pub fn bytes(self) -> usize {
        match self {
            Self::F64 => 8,
            Self::F32 => 4,
            Self::Bf16 | Self::F16 => 2,
        }
    }
}
