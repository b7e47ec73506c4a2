//! Declarations generated from NVIDIA's headers by `generate.sh`.
//!
//! Each module's `Api` is a table of its functions, filled when the library loads.
#![allow(missing_docs, non_camel_case_types, non_snake_case, non_upper_case_globals)]
#![allow(clippy::type_complexity, clippy::undocumented_unsafe_blocks)]

/// Turns the body of an `extern` block into a table of function pointers.
macro_rules! functions {
    ($(pub fn $name:ident($($argument:ident: $type:ty),* $(,)?) $(-> $output:ty)?;)*) => {
        #[derive(Clone, Copy, Debug)]
        pub struct Api {
            $(pub $name: unsafe extern "C" fn($($argument: $type),*) $(-> $output)?,)*
        }

        impl Api {
            pub(crate) fn load(library: &crate::library::Library) -> crate::Result<Self> {
                // SAFETY: each field has the type that the header gives its symbol.
                unsafe { Ok(Self { $($name: library.function(stringify!($name))?,)* }) }
            }
        }
    };
}

pub mod cublaslt;
pub mod cudnn;
pub mod driver;
pub mod nccl;
pub mod nvrtc;
