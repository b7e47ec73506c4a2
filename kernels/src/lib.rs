//! The CUDA C++ sources of gpu-tensor.
