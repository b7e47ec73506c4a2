//! Layers applied one after another.

use std::fmt;

use gpu_tensor::{Result, Tensor};

use crate::{Layer, Module};

/// Layers applied one after another, and named by their positions.
///
/// ```
/// # use gpu_nn::{Dropout, Linear, Module, Sequential};
/// # let device = gpu_tensor::Device::cpu().open()?;
/// let net = Sequential::new().then(Dropout::new(0.1)?).then(Linear::new(4, 2, &device)?);
/// assert_eq!(net.named_parameters()[0].0, "1.weight");
/// # Ok::<(), gpu_tensor::Error>(())
/// ```
#[derive(Default, Module)]
pub struct Sequential {
    #[module(rename = "")]
    layers: Vec<Box<dyn Stage>>,
}

/// A layer that can be cloned from behind a pointer.
trait Stage: Layer + Send + Sync {
    fn boxed_clone(&self) -> Box<dyn Stage>;
    fn type_name(&self) -> &'static str;
}

impl<L: Layer + Clone + Send + Sync + 'static> Stage for L {
    fn boxed_clone(&self) -> Box<dyn Stage> {
        Box::new(self.clone())
    }

    fn type_name(&self) -> &'static str {
        std::any::type_name::<L>()
    }
}

impl Sequential {
    /// No layers yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// These layers, and then `layer`.
    #[must_use]
    pub fn then(mut self, layer: impl Layer + Clone + Send + Sync + 'static) -> Self {
        self.push(layer);
        self
    }

    /// Adds a layer at the end.
    pub fn push(&mut self, layer: impl Layer + Clone + Send + Sync + 'static) {
        self.layers.push(Box::new(layer));
    }

    /// The layers in order, to set the mode of one or to freeze it.
    pub fn layers(&self) -> impl ExactSizeIterator<Item = &dyn Layer> {
        self.layers.iter().map(|layer| &**layer as &dyn Layer)
    }

    /// Applies each layer to the output of the one before.
    #[track_caller]
    pub fn forward(&self, input: &Tensor) -> Result<Tensor> {
        let mut value = input.clone();
        // Not a fold, whose closure would hide the caller's line from the layers.
        for layer in &self.layers {
            value = layer.forward(&value)?;
        }
        Ok(value)
    }
}

impl_layer!(Sequential);

impl Clone for Sequential {
    fn clone(&self) -> Self {
        Self { layers: self.layers.iter().map(|layer| layer.boxed_clone()).collect() }
    }
}

impl fmt::Debug for Sequential {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.layers.iter().map(|layer| layer.type_name())).finish()
    }
}
