//! A table of vectors, looked up by index.

use gpu_tensor::{DType, Device, Op, Parameter, Purpose, Result, Tensor, attribute};

use crate::Module;

/// The rows of `weight`, `[count, dim]`, that `indices` lists, as `[..., dim]`. The row
/// `padding_index` gets no gradient.
#[track_caller]
pub fn embedding(
    indices: &Tensor,
    weight: &Tensor,
    padding_index: Option<usize>,
) -> Result<Tensor> {
    let name = "embedding";
    attribute(Purpose::Activations, name, || {
        let shape = weight.shape();
        ensure!(shape.len() == 2, name, "the weight must be [count, dim], not {shape:?}");
        check_padding(name, padding_index, shape[0])?;
        let rows = weight.index_select(0, indices)?;
        let Some(padding) = padding_index.filter(|_| rows.requires_grad()) else { return Ok(rows) };

        let op = Op::new(name, &[&rows])?;
        let indices = op.save(indices);
        op.finish(rows, move |flow| {
            let indices = flow.saved(&indices)?.to_dtype(DType::I64)?;
            let is_padding = indices.eq(padding as i64)?.unsqueeze(-1)?;
            let gradient = flow.gradient()?.masked_fill(&is_padding, 0)?;
            flow.add(0, gradient)
        })
    })
}

fn check_padding(name: &'static str, padding_index: Option<usize>, count: usize) -> Result<()> {
    let Some(index) = padding_index else { return Ok(()) };
    ensure!(index < count, name, "the padding index {index} is out of range for {count} rows");
    Ok(())
}

/// A learned vector for each of `count` indices.
#[derive(Clone, Debug, Module)]
pub struct Embedding {
    /// `[count, dim]`
    pub weight: Parameter,
    padding_index: Option<usize>,
}

impl Embedding {
    /// A table of `count` vectors, each of `dim` standard normal numbers.
    #[track_caller]
    pub fn new(count: usize, dim: usize, device: &Device) -> Result<Self> {
        Self::builder(count, dim).build(device)
    }

    /// [`Embedding::new`] with options.
    pub fn builder(count: usize, dim: usize) -> EmbeddingBuilder {
        EmbeddingBuilder { count, dim, padding_index: None, dtype: DType::F32 }
    }

    /// From integers of any shape to `[..., dim]`. An index out of range is
    /// [bad data](gpu_tensor::Error::BadData).
    #[track_caller]
    pub fn forward(&self, indices: &Tensor) -> Result<Tensor> {
        attribute(Purpose::Activations, "Embedding::forward", || {
            embedding(indices, &self.weight.tensor(), self.padding_index)
        })
    }
}

impl_layer!(Embedding);

/// The options of an [`Embedding`].
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct EmbeddingBuilder {
    count: usize,
    dim: usize,
    padding_index: Option<usize>,
    dtype: DType,
}

impl EmbeddingBuilder {
    setters! {
        /// An index whose vector starts as zeros and gets no gradient.
        padding_index: usize,
        /// The type of the weights, `f32` by default.
        dtype: DType,
    }

    /// Makes the layer, with weights drawn from the device's generator.
    #[track_caller]
    pub fn build(self, device: &Device) -> Result<Embedding> {
        let (name, Self { count, dim, padding_index, dtype }) = ("Embedding::new", self);
        attribute(Purpose::Parameters, name, || {
            check_padding(name, padding_index, count)?;
            let mut weight = Tensor::randn(&[count, dim], dtype, device)?;
            if let Some(padding) = padding_index {
                let is_padding = Tensor::arange(count, device)?.eq(padding as i64)?;
                weight = weight.masked_fill(&is_padding.unsqueeze(1)?, 0)?;
            }
            Ok(Embedding { weight: Parameter::new(weight)?, padding_index })
        })
    }
}
