//! The standard types that a module's fields can have.

use gpu_tensor::{DType, Parameter};

use super::{Module, Visitor};

impl<M: Module> Module for [M] {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        self.iter().enumerate().for_each(|(index, child)| visitor.under(index, child));
    }

    fn visit_mut(&mut self, visit: &mut dyn FnMut(&mut Parameter)) {
        self.iter_mut().for_each(|child| child.visit_mut(visit));
    }
}

impl<M: Module> Module for Option<M> {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        self.iter().for_each(|child| child.visit(visitor));
    }

    fn visit_mut(&mut self, visit: &mut dyn FnMut(&mut Parameter)) {
        self.as_mut_slice().visit_mut(visit);
    }
}

macro_rules! owners {
    ($([$($generics:tt)*] $owner:ty => $contents:ty,)*) => {$(
        impl<$($generics)*> Module for $owner {
            fn visit(&self, visitor: &mut Visitor<'_>) {
                <$contents>::visit(self, visitor);
            }

            fn visit_mut(&mut self, visit: &mut dyn FnMut(&mut Parameter)) {
                <$contents>::visit_mut(self, visit);
            }
        }
    )*};
}
owners! {
    [M: Module] Vec<M> => [M],
    [M: Module, const N: usize] [M; N] => [M],
    [M: Module + ?Sized] Box<M> => M,
}

// `Tensor` is left out on purpose: one in a field would silently be neither moved nor saved.
macro_rules! settings {
    ($($type:ty),*) => {$(
        impl Module for $type {
            fn visit(&self, _: &mut Visitor<'_>) {}

            fn visit_mut(&mut self, _: &mut dyn FnMut(&mut Parameter)) {}
        }
    )*};
}
settings!(bool, usize, isize, u32, i32, u64, i64, f32, f64, String, DType);
