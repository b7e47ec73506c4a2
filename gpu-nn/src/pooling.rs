//! Pooling layers.

use gpu_tensor::fused::{
    PerAxis, PoolOptions, adaptive_avg_pool, adaptive_max_pool, avg_pool, max_pool,
};
use gpu_tensor::{Purpose, Result, Tensor, attribute};

use crate::Module;

/// Defines a layer that holds only `$settings`, and the function that it is a shell over.
macro_rules! layer {
    ($(#[$doc:meta])* $layer:ident, $function:ident = $op:ident($settings:ident: $type:ty)) => {
        #[doc = concat!("[`", stringify!($layer), "`] as a function: see [`", stringify!($op), "`].")]
        #[track_caller]
        pub fn $function(input: &Tensor, $settings: $type) -> Result<Tensor> {
            $op(input, $settings)
        }

        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Module)]
        #[must_use]
        pub struct $layer {
            #[module(skip)]
            $settings: $type,
        }

        impl $layer {
            /// Pools `[batch, channels, ...]` or `[channels, ...]`.
            #[track_caller]
            pub fn forward(&self, input: &Tensor) -> Result<Tensor> {
                attribute(Purpose::Activations, concat!(stringify!($layer), "::forward"), || {
                    $function(input, self.$settings)
                })
            }
        }

        impl_layer!($layer);
    };
}

/// A layer of sliding windows, with the settings that all of those have and one of its own.
macro_rules! sliding {
    ($(#[$doc:meta])* $layer:ident, $function:ident = $op:ident::<$axes:literal>, $own:ident: $type:ty) => {
        layer! { $(#[$doc])* $layer, $function = $op(options: PoolOptions<$axes>) }

        impl $layer {
            /// Windows of this size, side by side.
            pub fn new(size: impl PerAxis<$axes>) -> Self {
                Self { options: PoolOptions::new(size) }
            }

            sliding!(@settings stride: impl PerAxis<$axes>, padding: impl PerAxis<$axes>, ceil_mode: bool, $own: $type);
        }
    };
    (@settings $($name:ident: $type:ty),+) => {$(
        #[doc = concat!("Sets [`PoolOptions::", stringify!($name), "`].")]
        pub fn $name(self, $name: $type) -> Self {
            Self { options: self.options.$name($name) }
        }
    )+};
}

/// A layer whose windows follow from the size of its result.
macro_rules! adaptive {
    ($(#[$doc:meta])* $layer:ident, $function:ident = $op:ident::<$axes:literal>) => {
        layer! { $(#[$doc])* $layer, $function = $op(size: [usize; $axes]) }

        impl $layer {
            /// A layer whose result has this size.
            pub fn new(size: impl PerAxis<$axes>) -> Self {
                Self { size: size.per_axis() }
            }
        }
    };
}

sliding! {
    /// The largest in each window of a signal.
    MaxPool1d, max_pool1d = max_pool::<1>, dilation: impl PerAxis<1>
}

sliding! {
    /// The largest in each window of an image.
    ///
    /// ```
    /// # use gpu_tensor::{DType, Device, Tensor};
    /// let pool = gpu_nn::MaxPool2d::new(3).stride(2).padding(1);
    /// let images = Tensor::randn(&[4, 8, 32, 32], DType::F32, &Device::cpu().open()?)?;
    /// assert_eq!(pool.forward(&images)?.shape(), [4, 8, 16, 16]);
    /// # Ok::<(), gpu_tensor::Error>(())
    /// ```
    MaxPool2d, max_pool2d = max_pool::<2>, dilation: impl PerAxis<2>
}

sliding! {
    /// The mean of each window of a signal.
    AvgPool1d, avg_pool1d = avg_pool::<1>, count_include_pad: bool
}

sliding! {
    /// The mean of each window of an image.
    AvgPool2d, avg_pool2d = avg_pool::<2>, count_include_pad: bool
}

adaptive! {
    /// The largest in each of a fixed number of parts of a signal.
    AdaptiveMaxPool1d, adaptive_max_pool1d = adaptive_max_pool::<1>
}

adaptive! {
    /// The largest in each of a fixed number of parts of an image.
    AdaptiveMaxPool2d, adaptive_max_pool2d = adaptive_max_pool::<2>
}

adaptive! {
    /// The mean of each of a fixed number of parts of a signal.
    AdaptiveAvgPool1d, adaptive_avg_pool1d = adaptive_avg_pool::<1>
}

adaptive! {
    /// The mean of each of a fixed number of parts of an image.
    AdaptiveAvgPool2d, adaptive_avg_pool2d = adaptive_avg_pool::<2>
}
