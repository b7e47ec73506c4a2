//! Filling blocks with a pattern and checking it. No two words of a replay are alike, so a byte
//! that is lost, or moved to the wrong place, shows.

use cuda_sys::{DeviceBuffer, Function, LaunchConfig, Module, Stream, nvrtc::Compiler};
use gpu_alloc::{Block, Result};
use std::{ffi::c_void, slice};

const SOURCE: &str = include_str!("pattern.cu");

/// A block's pattern depends on the `line` of the trace that asked for it.
pub trait Pattern {
    fn fill(&mut self, block: &mut Block, line: usize) -> Result<()>;

    fn check(&mut self, block: &Block, line: usize) -> Result<()>;

    /// The first line whose block has failed a check.
    fn first_damaged(&self) -> Result<Option<usize>>;
}

/// The last word may reach into the block's rounding to 256 bytes, which is its own.
fn words_in(block: &Block) -> usize {
    block.len().div_ceil(8)
}

/// For a dry run, which has no contents.
pub struct Unchecked;

impl Pattern for Unchecked {
    fn fill(&mut self, _: &mut Block, _: usize) -> Result<()> {
        Ok(())
    }

    fn check(&mut self, _: &Block, _: usize) -> Result<()> {
        Ok(())
    }

    fn first_damaged(&self) -> Result<Option<usize>> {
        Ok(None)
    }
}

/// For the blocks of a host arena, and no others.
#[derive(Default)]
pub struct OnHost {
    first_damaged: Option<usize>,
}

fn words(line: usize) -> impl Iterator<Item = u64> {
    ((line as u64) << 40..).map(|position| position.wrapping_mul(0x9E37_79B9_7F4A_7C15))
}

impl Pattern for OnHost {
    fn fill(&mut self, block: &mut Block, line: usize) -> Result<()> {
        let pin = block.pin();
        // SAFETY: the block is aligned host memory, pinned, and borrowed by no one else.
        let found =
            unsafe { slice::from_raw_parts_mut(pin.address() as *mut u64, words_in(block)) };
        found.iter_mut().zip(words(line)).for_each(|(found, word)| *found = word);
        Ok(())
    }

    fn check(&mut self, block: &Block, line: usize) -> Result<()> {
        let pin = block.pin();
        // SAFETY: the block is aligned host memory, pinned, and not being written.
        let found = unsafe { slice::from_raw_parts(pin.address() as *const u64, words_in(block)) };
        if found.iter().zip(words(line)).fold(0, |bits, (found, word)| bits | found ^ word) != 0 {
            self.first_damaged = Some(self.first_damaged.map_or(line, |first| first.min(line)));
        }
        Ok(())
    }

    fn first_damaged(&self) -> Result<Option<usize>> {
        Ok(self.first_damaged)
    }
}

/// For the blocks of an arena on the same stream, and no others. Only the verdict waits.
pub struct OnCard {
    stream: Stream,
    fill: Function,
    check: Function,
    first_damaged: DeviceBuffer,
}

impl OnCard {
    pub fn new(stream: &Stream) -> Result<Self> {
        let context = stream.context();
        let (major, minor) = context.compute_capability();
        let arch = 10 * major + minor;
        let module = Module::load(context, &Compiler::load_for(arch)?.compile(SOURCE, arch, &[])?)?;
        let (fill, check) = (module.function("fill")?, module.function("check")?);
        let first_damaged = DeviceBuffer::new(context, 8)?;
        // SAFETY: the buffer is that long.
        unsafe { stream.fill(first_damaged.address(), 0xFF, 8) }?;
        Ok(Self { stream: stream.clone(), fill, check, first_damaged })
    }

    /// `rest` holds the kernel's parameters after the block's address and its length in words.
    fn launch(&self, kernel: &Function, block: &Block, rest: &[u64]) -> Result<()> {
        let (hold, count) = (block.arena().hold(), words_in(block));
        let values = [&[hold.address(block), count as u64], rest].concat();
        let args: Vec<*const c_void> = values.iter().map(|v| (&raw const *v).cast()).collect();
        let grid = [count.div_ceil(256 * 8).clamp(1, 1 << 20) as u32, 1, 1];
        let config = LaunchConfig { grid, block: [256, 1, 1], shared_bytes: 0 };
        // SAFETY: every parameter is 64 bits wide, and the kernels stay within `count` words.
        Ok(unsafe { self.stream.launch(kernel, config, &args) }?)
    }
}

impl Pattern for OnCard {
    fn fill(&mut self, block: &mut Block, line: usize) -> Result<()> {
        self.launch(&self.fill, block, &[line as u64])
    }

    fn check(&mut self, block: &Block, line: usize) -> Result<()> {
        self.launch(&self.check, block, &[line as u64, self.first_damaged.address()])
    }

    fn first_damaged(&self) -> Result<Option<usize>> {
        let mut bytes = [0; 8];
        // SAFETY: the buffer is that long.
        unsafe { self.stream.download(&mut bytes, self.first_damaged.address()) }?;
        let line = u64::from_le_bytes(bytes);
        Ok((line != u64::MAX).then_some(line as usize))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use gpu_alloc::{Arena, Purpose, Tag};

    fn one_changed_bit_is_found(arena: &Arena, pattern: &mut dyn Pattern) {
        for (line, len, at) in [(9, 1, 0), (7, 100_001, 100_000), (5, 100_000, 54_321)] {
            let mut block = arena.allocate(len, Tag::here(Purpose::Data)).unwrap();
            pattern.fill(&mut block, line).and(pattern.check(&block, line)).unwrap();
            assert_ne!(pattern.first_damaged().unwrap(), Some(line));
            let mut byte = [0];
            block.read(at, &mut byte).unwrap();
            block.write(at, &[byte[0] ^ 1]).and(pattern.check(&block, line)).unwrap();
            assert_eq!(pattern.first_damaged().unwrap(), Some(line));
        }
    }

    #[test]
    fn one_changed_bit_is_found_on_the_host() {
        one_changed_bit_is_found(&Arena::builder().host().unwrap(), &mut OnHost::default());
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn one_changed_bit_is_found_on_the_gpu() {
        let stream = Stream::new(&cuda_sys::Context::new(0).unwrap()).unwrap();
        let arena = Arena::builder().cuda(&stream).unwrap();
        one_changed_bit_is_found(&arena, &mut OnCard::new(&stream).unwrap());
    }

    #[test]
    #[ignore = "needs NVRTC"]
    fn nvrtc_compiles_the_pattern_kernels() {
        for arch in std::env::var("NVRTC_ARCHS").unwrap_or("90".into()).split_whitespace() {
            let arch = arch.parse().unwrap();
            let cubin = Compiler::load_for(arch).unwrap().compile(SOURCE, arch, &[]).unwrap();
            assert!(cubin.starts_with(b"\x7fELF"));
        }
    }
}
