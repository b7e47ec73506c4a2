//! Layers that have no weights.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use gpu_tensor::{Formula, Op, Purpose, Result, Tensor, attribute};

use crate::Module;

#[track_caller]
fn map(name: &'static str, formula: &Formula, input: &Tensor) -> Result<Tensor> {
    attribute(Purpose::Activations, name, || formula.apply(&[input], &[]).map(|[output]| output))
}

/// `x` above zero, else `slope * x`.
#[track_caller]
pub fn leaky_relu(input: &Tensor, slope: f64) -> Result<Tensor> {
    let leak = formula!(|x, side; slope| side.gt(0.0).if_else(x, x * slope));
    let op = Op::new("leaky_relu", &[input])?;
    let [output] = leak.apply(&[input, input], &[slope.into()])?;
    // The next layer keeps the output anyway, and it usually shows which side the input was on.
    let side = op.save(if slope >= 0.0 { &output } else { input });
    op.finish(output, move |flow| {
        let [gradient] = leak.apply(&[&flow.gradient()?, &flow.saved(&side)?], &[slope.into()])?;
        flow.add(0, gradient)
    })
}

/// `x` times the standard normal distribution function at `x`.
#[track_caller]
pub fn gelu(input: &Tensor) -> Result<Tensor> {
    map("gelu", formula!(|x| 0.5 * x * (1.0 + (x * FRAC_1_SQRT_2).erf())), input)
}

/// The approximation of [`gelu`] by `tanh`.
#[track_caller]
pub fn gelu_tanh(input: &Tensor) -> Result<Tensor> {
    let formula = formula!(|x| {
        let inner = FRAC_2_SQRT_PI * FRAC_1_SQRT_2 * (x + 0.044715 * x * x * x);
        0.5 * x * (1.0 + inner.tanh())
    });
    map("gelu_tanh", formula, input)
}

/// `x * sigmoid(x)`.
#[track_caller]
pub fn silu(input: &Tensor) -> Result<Tensor> {
    map("silu", formula!(|x| x * x.sigmoid()), input)
}

macro_rules! activations {
    ($($(#[$doc:meta])* $name:ident => $function:path,)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, Module)]
        pub struct $name;

        impl $name {
            /// Applies the function to each element.
            #[track_caller]
            pub fn forward(&self, input: &Tensor) -> Result<Tensor> {
                $function(input)
            }
        }

        impl_layer!($name);
    )*};
}
activations! {
    /// [`Tensor::relu`] as a layer.
    Relu => Tensor::relu,
    /// [`Tensor::sigmoid`] as a layer.
    Sigmoid => Tensor::sigmoid,
    /// [`Tensor::tanh`] as a layer.
    Tanh => Tensor::tanh,
    /// [`gelu`] as a layer.
    Gelu => gelu,
    /// [`gelu_tanh`] as a layer.
    GeluTanh => gelu_tanh,
    /// [`silu`] as a layer.
    Silu => silu,
}

/// [`leaky_relu`] as a layer. The default slope is 0.01.
#[derive(Clone, Copy, Debug, Module)]
pub struct LeakyRelu {
    slope: f64,
}

impl LeakyRelu {
    /// A layer with this slope below zero.
    pub fn new(slope: f64) -> Self {
        Self { slope }
    }

    /// Applies the function to each element.
    #[track_caller]
    pub fn forward(&self, input: &Tensor) -> Result<Tensor> {
        leaky_relu(input, self.slope)
    }
}

impl Default for LeakyRelu {
    fn default() -> Self {
        Self::new(0.01)
    }
}

/// [`Tensor::flatten`] as a layer. By default it merges every axis but the first.
#[derive(Clone, Copy, Debug, Module)]
pub struct Flatten {
    first: isize,
    last: isize,
}

impl Flatten {
    /// A layer that merges the axes from `first` to `last`, both included.
    pub fn new(first: isize, last: isize) -> Self {
        Self { first, last }
    }

    /// Merges the axes.
    #[track_caller]
    pub fn forward(&self, input: &Tensor) -> Result<Tensor> {
        input.flatten(self.first, self.last)
    }
}

impl Default for Flatten {
    fn default() -> Self {
        Self::new(1, -1)
    }
}

impl_layer!(LeakyRelu, Flatten);
