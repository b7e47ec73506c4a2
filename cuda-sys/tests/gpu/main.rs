//! Every wrapper on a real card: `cargo test -p cuda-sys -- --ignored gpu`.

mod array;
mod convolution;
mod driver;
mod matmul;
mod nccl;

use cuda_sys::{Context, Stream};

fn stream() -> Stream {
    Stream::new(&Context::new(0).unwrap()).unwrap()
}

/// Runs all cases before failing, so that one run on the card reports every fault.
fn check_all<T: std::fmt::Debug>(cases: Vec<T>, check: impl Fn(&T) -> Result<(), Failure>) {
    let failures: Vec<_> = cases
        .iter()
        .filter_map(|case| check(case).err().map(|failure| format!("{failure}\n  in {case:?}")))
        .collect();
    let first = failures[..failures.len().min(6)].join("\n");
    assert!(failures.is_empty(), "{} of {} failed, first:\n{first}", failures.len(), cases.len());
}

type Failure = Box<dyn std::error::Error>;
