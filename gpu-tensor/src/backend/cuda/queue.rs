//! The one place where work is put on the stream.

use cuda_sys::{Function, LaunchConfig, Stream};

use super::Arguments;
use crate::error::{Error, Result};

pub(super) struct Queue {
    stream: Stream,
    launches: u64,
}

/// The shape of a launch.
#[derive(Clone, Copy)]
pub(super) struct Grid {
    pub blocks: [usize; 2],
    pub threads: usize,
    pub shared_bytes: u32,
}

impl Grid {
    pub fn new(blocks: usize, threads: usize) -> Self {
        Self { blocks: [blocks, 1], threads, shared_bytes: 0 }
    }

    /// Enough blocks of `threads` for `count` threads.
    pub fn covering(count: usize, threads: usize) -> Self {
        Self::new(count.div_ceil(threads), threads)
    }
}

impl Queue {
    pub fn new(stream: Stream) -> Self {
        Self { stream, launches: 0 }
    }

    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    pub fn launches(&self) -> u64 {
        self.launches
    }

    /// # Safety
    /// `arguments` must be the kernel's one parameter, and with them and `grid` it must stay
    /// within memory that the engine vouches for.
    pub unsafe fn launch(
        &mut self,
        function: &Function,
        grid: Grid,
        arguments: &mut Arguments,
    ) -> Result<()> {
        let [x, y] = grid.blocks;
        if x > i32::MAX as usize || y > usize::from(u16::MAX) {
            return Err(Error::invalid(
                "launch",
                format!("{x} by {y} blocks are too many for {}", function.name()),
            ));
        }
        let config = LaunchConfig {
            grid: [x as u32, y as u32, 1],
            block: [grid.threads as u32, 1, 1],
            shared_bytes: grid.shared_bytes,
        };
        self.launches += 1;
        // SAFETY: the caller's promise.
        Ok(unsafe { self.stream.launch(function, config, &[arguments.finish().as_ptr().cast()]) }?)
    }

    /// Lets a library put one call on the stream.
    pub fn call(&mut self, call: impl FnOnce(&Stream) -> cuda_sys::Result<()>) -> Result<()> {
        self.launches += 1;
        Ok(call(&self.stream)?)
    }
}
