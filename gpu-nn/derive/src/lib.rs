//! The derive macro behind gpu-nn's Module.
