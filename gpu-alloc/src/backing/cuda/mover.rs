//! The host's side of `move_down.cu`.

use cuda_sys::{DeviceBuffer, DevicePtr, Function, LaunchConfig, Module, Result, Stream};

const PTX: &[u8] = include_bytes!("move_down.ptx");

const WORD_BYTES: usize = 16;
const THREADS: u32 = 256;
const TILE_BYTES: usize = THREADS as usize * 8 * WORD_BYTES;
const MOST_TILES: usize = 1 << 15;
const STATE_BYTES: usize = 128 + 8 * MOST_TILES;

/// Overlapping moves on one stream. Its launches share their state, so they must run in turn.
pub struct Mover {
    stream: Stream,
    kernel: Function,
    state: DeviceBuffer,
}

impl Mover {
    /// Loads the kernel now, since by the time it is needed the card may have no room for it.
    pub fn new(stream: &Stream) -> Result<Self> {
        let kernel = Module::load(stream.context(), PTX)?.function("move_down")?;
        let state = DeviceBuffer::new(stream.context(), STATE_BYTES)?;
        // SAFETY: the buffer is that long, and freeing it waits for the stream.
        unsafe { stream.fill(state.address(), 0, STATE_BYTES) }?;
        Ok(Self { stream: stream.clone(), kernel, state })
    }

    /// Queues a move of `bytes` from `source` to `source - gap`.
    ///
    /// # Safety
    /// Both ranges must be valid on the stream, and all three numbers multiples of 16.
    pub unsafe fn move_down(&self, source: DevicePtr, gap: usize, bytes: usize) -> Result<()> {
        let (gap, state) = ((gap / WORD_BYTES) as u64, self.state.address());
        // Going upwards, each launch overwrites only what it or an earlier one has read.
        for start in (0..bytes).step_by(MOST_TILES * TILE_BYTES) {
            let part = (bytes - start).min(MOST_TILES * TILE_BYTES);
            let (source, words) = (source + start as u64, (part / WORD_BYTES) as u32);
            let grid = [part.div_ceil(TILE_BYTES) as u32, 1, 1];
            let config = LaunchConfig { grid, block: [THREADS, 1, 1], shared_bytes: 0 };
            let args = [
                (&raw const source).cast(),
                (&raw const gap).cast(),
                (&raw const words).cast(),
                (&raw const state).cast(),
            ];
            // SAFETY: these are the kernel's four parameters. It stays within the two ranges, and
            // the state has a flag for each tile.
            unsafe { self.stream.launch(&self.kernel, config, &args) }?;
        }
        Ok(())
    }
}
