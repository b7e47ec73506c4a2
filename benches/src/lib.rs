//! Reference workloads and benchmarks.
