//! Bindings to the CUDA driver and NVIDIA's libraries, loaded at run time.
