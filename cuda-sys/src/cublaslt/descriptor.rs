//! Owners of cuBLASLt's three kinds of descriptor, each filled in from a [`Matmul`].

use std::ffi::c_void;
use std::ptr::null_mut;

use super::matmul::{Matmul, Matrix, Stored};
use crate::library::{Shared, call};
use crate::sys::cublaslt::{self as sys, Api};
use crate::{Element, Result};

macro_rules! descriptor {
    ($name:ident, $raw:ty, $attribute:ty, $set:ident, $destroy:ident) => {
        #[derive(Debug)]
        pub(super) struct $name {
            api: Api,
            raw: Shared<$raw>,
        }

        impl $name {
            pub fn raw(&self) -> $raw {
                self.raw.0
            }

            pub fn set<T: Copy>(&mut self, attribute: $attribute, value: T) -> Result<()> {
                let bytes: *const c_void = (&raw const value).cast();
                // SAFETY: the library copies the value, and refuses one of the wrong size.
                unsafe { call!(self.api, $set(self.raw.0, attribute, bytes, size_of::<T>())) }
            }
        }

        impl Drop for $name {
            fn drop(&mut self) {
                // SAFETY: this is the only owner, and the descriptor is host memory alone.
                unsafe { (self.api.$destroy)(self.raw.0) };
            }
        }
    };
}

descriptor!(
    Operation,
    sys::cublasLtMatmulDesc_t,
    sys::cublasLtMatmulDescAttributes_t,
    cublasLtMatmulDescSetAttribute,
    cublasLtMatmulDescDestroy
);
descriptor!(
    Layout,
    sys::cublasLtMatrixLayout_t,
    sys::cublasLtMatrixLayoutAttribute_t,
    cublasLtMatrixLayoutSetAttribute,
    cublasLtMatrixLayoutDestroy
);
descriptor!(
    Preference,
    sys::cublasLtMatmulPreference_t,
    sys::cublasLtMatmulPreferenceAttributes_t,
    cublasLtMatmulPreferenceSetAttribute,
    cublasLtMatmulPreferenceDestroy
);

impl Operation {
    pub fn describe(api: &Api, matmul: &Matmul) -> Result<Self> {
        let (compute, scale) = match matmul.element {
            Element::F64 => (sys::CUBLAS_COMPUTE_64F, sys::CUDA_R_64F),
            Element::F32 if matmul.tf32 => (sys::CUBLAS_COMPUTE_32F_FAST_TF32, sys::CUDA_R_32F),
            _ => (sys::CUBLAS_COMPUTE_32F, sys::CUDA_R_32F),
        };
        let mut raw = null_mut();
        // SAFETY: the result goes to a local.
        unsafe { call!(api, cublasLtMatmulDescCreate(&mut raw, compute, scale)) }?;
        let mut operation = Self { api: *api, raw: Shared(raw) };

        let op = |of: Matrix| if of.transposed { sys::CUBLAS_OP_T } else { sys::CUBLAS_OP_N };
        operation.set(sys::CUBLASLT_MATMUL_DESC_TRANSA, op(matmul.a))?;
        operation.set(sys::CUBLASLT_MATMUL_DESC_TRANSB, op(matmul.b))?;
        if matmul.bias {
            operation.set(sys::CUBLASLT_MATMUL_DESC_EPILOGUE, sys::CUBLASLT_EPILOGUE_BIAS)?;
        }
        Ok(operation)
    }
}

impl Layout {
    pub fn describe(api: &Api, matmul: &Matmul, stored: &Stored) -> Result<Self> {
        let element = match stored.element {
            Element::F32 => sys::CUDA_R_32F,
            Element::F64 => sys::CUDA_R_64F,
            Element::Bf16 => sys::CUDA_R_16BF,
            Element::F16 => sys::CUDA_R_16F,
        };
        let (rows, columns) = (stored.rows as u64, stored.columns as u64);
        let (leading, stride) = (stored.matrix.leading as i64, stored.matrix.batch_stride as i64);
        let mut raw = null_mut();
        // SAFETY: the result goes to a local.
        unsafe {
            call!(api, cublasLtMatrixLayoutCreate(&mut raw, element, rows, columns, leading))
        }?;
        let mut layout = Self { api: *api, raw: Shared(raw) };

        if matmul.batch > 1 {
            layout.set(sys::CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, matmul.batch as i32)?;
            layout.set(sys::CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, stride)?;
        }
        Ok(layout)
    }
}

impl Preference {
    pub fn describe(api: &Api, matmul: &Matmul) -> Result<Self> {
        let mut raw = null_mut();
        // SAFETY: the result goes to a local.
        unsafe { call!(api, cublasLtMatmulPreferenceCreate(&mut raw)) }?;
        let mut preference = Self { api: *api, raw: Shared(raw) };

        let workspace = matmul.workspace_bytes as u64;
        preference.set(sys::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, workspace)?;
        // Every split-K scheme sums in a fixed order, but the others sum in the result's type.
        if matches!(matmul.element, Element::Bf16 | Element::F16) {
            let scheme = sys::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE;
            preference.set(sys::CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, scheme)?;
        }
        let alignments = [
            sys::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES,
            sys::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
            sys::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES,
            sys::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES,
        ];
        for (attribute, Stored { matrix, element, .. }) in
            alignments.into_iter().zip(matmul.stored())
        {
            // The later matrices of a batch are only as aligned as the stride between them.
            let stride = if matmul.batch > 1 { matrix.batch_stride } else { 0 };
            let offsets = stride.wrapping_mul(element.bytes()) | matrix.alignment as usize;
            preference.set(attribute, 1u32 << offsets.trailing_zeros())?;
        }
        Ok(preference)
    }
}
