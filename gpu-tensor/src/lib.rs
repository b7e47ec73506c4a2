//! Tensors and autograd within a memory budget.
