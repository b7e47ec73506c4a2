//! The description of a convolution, which serves as the key of a plan.

use super::descriptor::Descriptor;
use crate::error::ensure;
use crate::sys::cudnn::{self as sys, Api};
use crate::{Element, Result};

/// The identifiers by which a plan is told the addresses of x, w and y.
pub(super) const TENSOR_IDS: [i64; 3] = [1, 2, 3];

/// Which tensor of `y = x ⋆ w` is computed from the other two.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Pass {
    /// Writes y.
    Forward,
    /// Writes the gradient of x, given that of y.
    InputGradient,
    /// Writes the gradient of w, given that of y.
    WeightGradient,
}

/// One pass of a 2-D cross-correlation. Pairs are `[height, width]`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Convolution {
    /// What is computed. The result overwrites its tensor.
    pub pass: Pass,
    /// The type of all three tensors.
    pub element: Element,
    /// Whether `f32` operands may be rounded to TF32. Other types ignore it.
    pub tf32: bool,
    /// `[batch, inputs, height, width]`.
    pub x: Tensor4,
    /// `[outputs, inputs / groups, height, width]`, which settles the number of groups.
    pub w: Tensor4,
    /// `[batch, outputs, height, width]`.
    pub y: Tensor4,
    /// The step from one window to the next.
    pub stride: [usize; 2],
    /// The step from one tap of a window to the next.
    pub dilation: [usize; 2],
    /// Zeros above and to the left of x.
    pub pad_before: [usize; 2],
    /// Zeros below and to the right of x.
    pub pad_after: [usize; 2],
    /// The most scratch that an engine may use, in bytes.
    pub workspace_limit: usize,
}

/// How a tensor lies in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tensor4 {
    /// Its sizes, with channels second whatever the layout.
    pub dims: [usize; 4],
    /// Its strides in elements. cuDNN tells the layout from these, even along sizes of 1.
    pub strides: [usize; 4],
    /// A power of two that divides the address. Most engines need 16.
    pub alignment: u32,
}

impl Convolution {
    pub(super) fn validate(&self) -> Result<()> {
        let (x, w, y) = (self.x.dims, self.w.dims, self.y.dims);
        for (name, tensor) in [('x', self.x), ('w', self.w), ('y', self.y)] {
            let Tensor4 { dims, strides, alignment } = tensor;
            ensure!(
                !dims.contains(&0)
                    && dims.iter().chain(&strides).all(|&n| i64::try_from(n).is_ok()),
                "{name} is empty or too large: sizes {dims:?}, strides {strides:?}"
            );
            ensure!(
                alignment.is_power_of_two() && alignment as usize >= self.element.bytes(),
                "{name}'s alignment of {alignment} is not a power of two of at least its element size"
            );
        }
        ensure!(
            x[0] == y[0] && w[0] == y[1] && x[1] % w[1] == 0 && w[0] % (x[1] / w[1]) == 0,
            "the batches or channels of x {x:?}, w {w:?} and y {y:?} do not agree"
        );
        ensure!(
            [0, 1].map(|axis| self.windows(axis)) == [Some(y[2]), Some(y[3])],
            "y's height and width do not follow from the rest of {self:?}"
        );
        Ok(())
    }

    /// How many windows fit along an axis, if any do.
    fn windows(&self, axis: usize) -> Option<usize> {
        let [stride, dilation, before, after] =
            [self.stride, self.dilation, self.pad_before, self.pad_after].map(|pair| pair[axis]);
        let last = (self.x.dims[2 + axis] - 1).checked_add(before)?.checked_add(after)?;
        let reach = (self.w.dims[2 + axis] - 1).checked_mul(dilation)?;
        let in_range = dilation > 0 && i64::try_from(last.max(stride).max(dilation)).is_ok();
        in_range.then_some(last.checked_sub(reach)?.checked_div(stride)? + 1)
    }

    /// The one node of the graph.
    pub(super) fn operation(&self, api: &Api) -> Result<Descriptor> {
        let (kind, [alpha, beta, geometry, x, w, y]) = self.pass.attributes();
        let operation = Descriptor::new(api, kind)?
            .with_part(geometry, self.geometry(api)?)?
            .with_part(x, self.tensor(api, &self.x, TENSOR_IDS[0])?)?
            .with_part(w, self.tensor(api, &self.w, TENSOR_IDS[1])?)?
            .with_part(y, self.tensor(api, &self.y, TENSOR_IDS[2])?)?;
        match self.element {
            Element::F64 => operation.with(alpha, &[1f64])?.with(beta, &[0f64])?.finalize(),
            _ => operation.with(alpha, &[1f32])?.with(beta, &[0f32])?.finalize(),
        }
    }

    fn geometry(&self, api: &Api) -> Result<Descriptor> {
        let sum = if self.element == Element::F64 { Element::F64 } else { Element::F32 };
        Descriptor::new(api, sys::CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR)?
            .with(sys::CUDNN_ATTR_CONVOLUTION_COMP_TYPE, &[data_type(sum)])?
            .with(sys::CUDNN_ATTR_CONVOLUTION_CONV_MODE, &[sys::CUDNN_CROSS_CORRELATION])?
            .with(sys::CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, &[2i64])?
            .with(sys::CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, &signed(self.pad_before))?
            .with(sys::CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, &signed(self.pad_after))?
            .with(sys::CUDNN_ATTR_CONVOLUTION_DILATIONS, &signed(self.dilation))?
            .with(sys::CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, &signed(self.stride))?
            .finalize()
    }

    fn tensor(&self, api: &Api, tensor: &Tensor4, id: i64) -> Result<Descriptor> {
        Descriptor::new(api, sys::CUDNN_BACKEND_TENSOR_DESCRIPTOR)?
            .with(sys::CUDNN_ATTR_TENSOR_DATA_TYPE, &[data_type(self.element)])?
            .with(sys::CUDNN_ATTR_TENSOR_DIMENSIONS, &signed(tensor.dims))?
            .with(sys::CUDNN_ATTR_TENSOR_STRIDES, &signed(tensor.strides))?
            .with(sys::CUDNN_ATTR_TENSOR_UNIQUE_ID, &[id])?
            .with(sys::CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, &[i64::from(tensor.alignment)])?
            .finalize()
    }
}

impl Pass {
    /// The kind of operation, and its names for alpha, beta, the geometry, x, w and y.
    fn attributes(
        self,
    ) -> (sys::cudnnBackendDescriptorType_t, [sys::cudnnBackendAttributeName_t; 6]) {
        match self {
            Self::Forward => (
                sys::CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR,
                [
                    sys::CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA,
                    sys::CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA,
                    sys::CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC,
                    sys::CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X,
                    sys::CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W,
                    sys::CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y,
                ],
            ),
            Self::InputGradient => (
                sys::CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR,
                [
                    sys::CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_ALPHA,
                    sys::CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_BETA,
                    sys::CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC,
                    sys::CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX,
                    sys::CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W,
                    sys::CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY,
                ],
            ),
            Self::WeightGradient => (
                sys::CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR,
                [
                    sys::CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_ALPHA,
                    sys::CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_BETA,
                    sys::CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC,
                    sys::CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X,
                    sys::CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW,
                    sys::CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY,
                ],
            ),
        }
    }
}

fn data_type(element: Element) -> sys::cudnnDataType_t {
    match element {
        Element::F32 => sys::CUDNN_DATA_FLOAT,
        Element::F64 => sys::CUDNN_DATA_DOUBLE,
        Element::Bf16 => sys::CUDNN_DATA_BFLOAT16,
        Element::F16 => sys::CUDNN_DATA_HALF,
    }
}

fn signed<const N: usize>(sizes: [usize; N]) -> [i64; N] {
    sizes.map(|size| size as i64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn inconsistent_geometry_is_refused() {
        let tensor = |dims @ [_, c, h, w]: [usize; 4]| Tensor4 {
            dims,
            strides: [c * h * w, h * w, w, 1],
            alignment: 16,
        };
        let valid = Convolution {
            pass: Pass::Forward,
            element: Element::F32,
            tf32: false,
            x: tensor([2, 6, 9, 8]),
            w: tensor([4, 3, 3, 2]),
            y: tensor([2, 4, 4, 7]),
            stride: [2, 1],
            dilation: [1, 2],
            pad_before: [0, 1],
            pad_after: [1, 0],
            workspace_limit: 0,
        };
        assert_eq!(valid.validate(), Ok(()));

        let faults: [fn(&mut Convolution); 11] = [
            |c| c.w.dims[1] = 0,
            |c| c.w.dims[1] = 4,
            |c| c.w.dims[1] = 2,
            |c| c.w.dims[2] = 20,
            |c| c.y.dims[0] = 3,
            |c| c.y.dims[3] = 8,
            |c| c.stride[0] = 0,
            |c| c.dilation[1] = 0,
            |c| c.pad_after[0] = usize::MAX,
            |c| c.x.strides[0] = usize::MAX,
            |c| c.x.alignment = 12,
        ];
        for fault in faults {
            let mut convolution = valid.clone();
            fault(&mut convolution);
            assert!(convolution.validate().is_err(), "{convolution:?}");
        }
    }
}
