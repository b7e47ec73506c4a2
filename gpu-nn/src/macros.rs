//! Shorthands that the layers share.

/// Returns an [`Error::Invalid`](gpu_tensor::Error::Invalid) unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $op:expr, $($reason:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err(gpu_tensor::Error::invalid($op, format!($($reason)+)));
        }
    };
}

/// A `&'static Formula`, traced on first use: `formula!(|x, y; scale| x * y * scale)`.
macro_rules! formula {
    (|$($input:ident),+ $(; $($scalar:ident),+)?| [$($output:expr),+]) => {{
        static FORMULA: std::sync::LazyLock<gpu_tensor::Formula> = std::sync::LazyLock::new(|| {
            gpu_tensor::Formula::new(|f| {
                let [$($input),+] = f.inputs();
                $(let [$($scalar),+] = f.scalars();)?
                vec![$($output),+]
            })
        });
        &*FORMULA
    }};
    (|$($input:ident),+ $(; $($scalar:ident),+)?| $output:expr) => {
        formula!(|$($input),+ $(; $($scalar),+)?| [$output])
    };
}

/// A builder's methods, each of which sets the field of its name.
macro_rules! setters {
    ($($(#[$doc:meta])* $name:ident: $type:ty,)*) => {$(
        $(#[$doc])*
        pub fn $name(mut self, $name: $type) -> Self {
            self.$name = $name.into();
            self
        }
    )*};
}

/// Implements [`Layer`](crate::Layer) by each type's own `forward`, which needs no import.
macro_rules! impl_layer {
    ($($type:ty),+) => {$(
        impl $crate::Layer for $type {
            fn forward(&self, input: &gpu_tensor::Tensor) -> gpu_tensor::Result<gpu_tensor::Tensor> {
                <$type>::forward(self, input)
            }
        }
    )+};
}
