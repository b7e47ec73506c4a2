//! Work that is recorded once and launched many times.

use std::ptr::null_mut;
use std::sync::{PoisonError, RwLock};

use crate::library::{Shared, call};
use crate::sys::driver as cu;
use crate::{Context, Result, Stream};

/// Read by captures, and written by waits for a whole card, which fail during one.
static CAPTURES: RwLock<()> = RwLock::new(());

/// Runs `wait` while no thread is capturing.
pub(crate) fn between_captures<T>(wait: impl FnOnce() -> T) -> T {
    let _exclusive = CAPTURES.write().unwrap_or_else(PoisonError::into_inner);
    wait()
}

/// A recorded sequence of work, with its arguments and addresses fixed.
#[derive(Debug)]
pub struct Graph {
    context: Context,
    raw: Shared<cu::CUgraphExec>,
}

impl Graph {
    /// Records what `record` queues on `stream`, without running it.
    ///
    /// `record` must not wait for anything, nor drop a module or a reservation. If it fails, or
    /// another library's thread spoils the capture, the stream is still usable.
    pub fn capture(stream: &Stream, record: impl FnOnce() -> Result<()>) -> Result<Self> {
        let api = stream.enter()?;
        let (mut recording, mut raw) = (null_mut(), null_mut());
        let shared = CAPTURES.read().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: the stream is alive, the results go to locals, and the recording is ours.
        unsafe {
            call!(
                api,
                cuStreamBeginCapture_v2(stream.raw(), cu::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
            )?;
            let recorded = record();
            let ended = call!(api, cuStreamEndCapture(stream.raw(), &mut recording));
            drop(shared);
            let built = recorded
                .and(ended)
                .and_then(|()| call!(api, cuGraphInstantiateWithFlags(&mut raw, recording, 0)));
            if !recording.is_null() {
                (api.cuGraphDestroy)(recording);
            }
            built?;
        }
        Ok(Self { context: stream.context().clone(), raw: Shared(raw) })
    }

    /// Queues the recorded work.
    ///
    /// # Safety
    /// It must be as safe to queue now as it was when it was recorded, with its kernels still loaded.
    pub unsafe fn launch(&self, stream: &Stream) -> Result<()> {
        self.context.require_same("the stream", stream.context())?;
        // SAFETY: the caller's promise.
        unsafe { call!(stream.enter()?, cuGraphLaunch(self.raw.0, stream.raw())) }
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: this is the only owner. The driver lets launches under way finish.
        self.context.clean_up(|api| unsafe { (api.cuGraphExecDestroy)(self.raw.0) });
    }
}
