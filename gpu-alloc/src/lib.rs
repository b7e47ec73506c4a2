//! A compacting arena with a hard budget, for GPU and host memory.
