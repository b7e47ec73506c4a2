//! The back end that computes nothing, so that a program's memory can be known without a GPU.

use super::convolution::{Convolution, ConvolutionOperands};
use super::pooling::Pool;
use super::{
    Backend, Counters, CrossEntropy, Fault, Indexed, Map, Matmul, Operand, Reduce, Rows, Sample,
};
use crate::error::Result;

#[derive(Default)]
pub(crate) struct DryRun {
    counters: Counters,
}

/// Defines operations that only count themselves.
macro_rules! counted {
    ($($name:ident($($argument:ty),*);)*) => {$(
        fn $name(&mut self, $(_: $argument),*) -> Result<()> {
            self.counters.launches += 1;
            Ok(())
        }
    )*};
}

impl Backend for DryRun {
    counted! {
        map(&Map<'_>);
        reduce(&Reduce<'_>);
        matmul(&Matmul<'_>);
        convolve(&Convolution, &ConvolutionOperands<'_>);
        pool(&Pool<'_>);
        join(&[Operand], usize, &Operand);
        gather(&Indexed<'_>);
        scatter_add(&Indexed<'_>);
        softmax(&Rows<'_>, bool);
        custom(&super::custom::Custom<'_>);
        cross_entropy(&CrossEntropy<'_>);
        sample(&Sample<'_>);
        cumsum(&Rows<'_>);
        argsort(&Rows<'_>, bool);
    }

    fn upload(&mut self, _address: u64, _bytes: &[u8]) -> Result<()> {
        Ok(())
    }

    fn download(&mut self, _address: u64, bytes: &mut [u8]) -> Result<()> {
        bytes.fill(0);
        Ok(())
    }

    fn wait(&mut self) -> Result<Option<Fault>> {
        Ok(None)
    }

    fn counters(&self) -> Counters {
        self.counters
    }
}
