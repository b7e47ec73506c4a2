//! Convolutional layers.

use std::marker::PhantomData;

use gpu_tensor::fused::{ConvOptions, Padding, PerAxis, conv, conv_transpose};
use gpu_tensor::{DType, Device, Parameter, Purpose, Result, Tensor, attribute};

use crate::{Module, init};

/// Defines a layer, and the function that it is a shell over.
macro_rules! layer {
    ($(#[$doc:meta])* $layer:ident, $function:ident = $op:ident::<$axes:literal>, $kind:expr) => {
        #[doc = concat!("[`", stringify!($layer), "`] as a function: see [`", stringify!($op), "`].")]
        #[track_caller]
        pub fn $function(
            input: &Tensor,
            weight: &Tensor,
            bias: Option<&Tensor>,
            options: ConvOptions<$axes>,
        ) -> Result<Tensor> {
            $op(input, weight, bias, options)
        }

        $(#[$doc])*
        #[derive(Clone, Debug, Module)]
        pub struct $layer {
            /// `[outputs, inputs / groups, ...]`, or `[inputs, outputs / groups, ...]` if transposed.
            pub weight: Parameter,
            /// `[outputs]`
            pub bias: Option<Parameter>,
            #[module(skip)]
            options: ConvOptions<$axes>,
        }

        impl $layer {
            /// A layer from `inputs` channels to `outputs`, with a bias and no padding.
            #[track_caller]
            pub fn new(
                inputs: usize,
                outputs: usize,
                kernel_size: impl PerAxis<$axes>,
                device: &Device,
            ) -> Result<Self> {
                Self::builder(inputs, outputs, kernel_size).build(device)
            }

            /// [`Self::new`] with options.
            pub fn builder(
                inputs: usize,
                outputs: usize,
                kernel_size: impl PerAxis<$axes>,
            ) -> ConvBuilder<Self, $axes> {
                ConvBuilder::new(inputs, outputs, kernel_size.per_axis())
            }

            /// From `[batch, inputs, ...]` to `[batch, outputs, ...]`, or the same with no batch.
            #[track_caller]
            pub fn forward(&self, input: &Tensor) -> Result<Tensor> {
                let bias = self.bias.as_ref().map(Parameter::tensor);
                attribute(Purpose::Activations, concat!(stringify!($layer), "::forward"), || {
                    $function(input, &self.weight.tensor(), bias.as_ref(), self.options)
                })
            }
        }

        impl ConvBuilder<$layer, $axes> {
            /// Makes the layer, with weights drawn from the device's generator.
            #[track_caller]
            pub fn build(self, device: &Device) -> Result<$layer> {
                let (weight, bias) = self.draw(concat!(stringify!($layer), "::new"), $kind, device)?;
                Ok($layer { weight, bias, options: self.options })
            }
        }

        impl_layer!($layer);
    };
}

layer! {
    /// A convolution along one axis.
    ///
    /// ```
    /// # use gpu_nn::{Conv1d, Padding};
    /// # use gpu_tensor::{DType, Device, Tensor};
    /// # let device = Device::cpu().open()?;
    /// let layer = Conv1d::builder(3, 8, 2).dilation(16).padding(Padding::Causal).build(&device)?;
    /// let signal = Tensor::randn(&[4, 3, 100], DType::F32, &device)?;
    /// assert_eq!(layer.forward(&signal)?.shape(), [4, 8, 100]);
    /// # Ok::<(), gpu_tensor::Error>(())
    /// ```
    Conv1d, conv1d = conv::<1>, Kind::Plain
}

layer! {
    /// A convolution over height and width.
    ///
    /// ```
    /// # use gpu_nn::{Conv2d, Module};
    /// # use gpu_tensor::{DType, Device, Tensor};
    /// # let device = Device::cpu().open()?;
    /// let layer = Conv2d::builder(3, 8, 3).stride(2).padding(1).build(&device)?;
    /// layer.to_channels_last()?;
    /// let features = layer.forward(&Tensor::randn(&[4, 3, 32, 32], DType::F32, &device)?)?;
    /// assert_eq!(features.shape(), [4, 8, 16, 16]);
    /// assert!(features.is_channels_last());
    /// # Ok::<(), gpu_tensor::Error>(())
    /// ```
    Conv2d, conv2d = conv::<2>, Kind::Plain
}

layer! {
    /// The transpose of a [`Conv1d`], whose stride makes a signal longer.
    ConvTranspose1d, conv_transpose1d = conv_transpose::<1>, Kind::Transposed
}

layer! {
    /// The transpose of a [`Conv2d`], whose stride makes an image larger.
    ConvTranspose2d, conv_transpose2d = conv_transpose::<2>, Kind::Transposed
}

enum Kind {
    Plain,
    Transposed,
}

/// The options of a convolutional layer `L` over `N` axes. Those that bear on the input are
/// checked against it, in `forward`.
#[derive(Clone, Debug)]
#[must_use]
pub struct ConvBuilder<L, const N: usize> {
    inputs: usize,
    outputs: usize,
    kernel_size: [usize; N],
    groups: usize,
    options: ConvOptions<N>,
    bias: bool,
    dtype: DType,
    builds: PhantomData<L>,
}

impl<L, const N: usize> ConvBuilder<L, N> {
    fn new(inputs: usize, outputs: usize, kernel_size: [usize; N]) -> Self {
        let (options, dtype, builds) = (ConvOptions::new(), DType::F32, PhantomData);
        Self { inputs, outputs, kernel_size, groups: 1, options, bias: true, dtype, builds }
    }

    /// The step from one window to the next, 1 by default.
    pub fn stride(self, stride: impl PerAxis<N>) -> Self {
        Self { options: self.options.stride(stride), ..self }
    }

    /// A number, one for each axis, or a [`Padding`]. There is none by default.
    pub fn padding(self, padding: impl Into<Padding<N>>) -> Self {
        Self { options: self.options.padding(padding), ..self }
    }

    /// The step from one tap of the kernel to the next, 1 by default.
    pub fn dilation(self, dilation: impl PerAxis<N>) -> Self {
        Self { options: self.options.dilation(dilation), ..self }
    }

    /// Splits the channels into this many convolutions, side by side.
    pub fn groups(self, groups: usize) -> Self {
        Self { groups, options: self.options.groups(groups), ..self }
    }

    /// What a transposed layer adds to the end of its output: less than the stride, or than the
    /// dilation.
    pub fn output_padding(self, output_padding: impl PerAxis<N>) -> Self {
        Self { options: self.options.output_padding(output_padding), ..self }
    }

    setters! {
        /// Whether there is a bias, as there is by default.
        bias: bool,
        /// The type of the weights, `f32` by default.
        dtype: DType,
    }

    /// The weight and the bias.
    #[track_caller]
    fn draw(
        &self,
        name: &'static str,
        kind: Kind,
        device: &Device,
    ) -> Result<(Parameter, Option<Parameter>)> {
        let &Self { inputs, outputs, kernel_size, groups, bias, dtype, .. } = self;
        ensure!(
            inputs > 0 && outputs > 0 && !kernel_size.contains(&0),
            name,
            "{inputs} inputs, {outputs} outputs and a kernel of {kernel_size:?} leave no weights"
        );
        ensure!(
            inputs.is_multiple_of(groups) && outputs.is_multiple_of(groups),
            name,
            "{inputs} inputs and {outputs} outputs do not divide into {groups} groups"
        );
        let channels = match kind {
            Kind::Plain => [outputs, inputs / groups],
            Kind::Transposed => [inputs, outputs / groups],
        };
        let fan_in = kernel_size.into_iter().fold(channels[1], usize::saturating_mul);
        let draw = |shape: &[usize]| init::uniform(shape, fan_in, dtype, device);
        attribute(Purpose::Parameters, name, || {
            let weight = draw(&[&channels[..], &kernel_size].concat())?;
            Ok((weight, bias.then(|| draw(&[outputs])).transpose()?))
        })
    }
}
