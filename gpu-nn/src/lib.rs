//! Layers, losses and optimizers for gpu-tensor.
