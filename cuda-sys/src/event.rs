//! A point in a stream, to wait for or to time.

use std::ptr::null_mut;

use crate::library::{Shared, call};
use crate::sys::driver as cu;
use crate::{Context, Result, Stream};

/// A marker that the card stamps with the time when a stream reaches it.
#[derive(Debug)]
pub struct Event {
    context: Context,
    raw: Shared<cu::CUevent>,
}

impl Event {
    /// Creates an event on the context's card.
    pub fn new(context: &Context) -> Result<Self> {
        Self::with_flags(context, cu::CU_EVENT_DEFAULT)
    }

    /// Creates one that only orders streams, which costs less.
    pub fn untimed(context: &Context) -> Result<Self> {
        Self::with_flags(context, cu::CU_EVENT_DISABLE_TIMING)
    }

    fn with_flags(context: &Context, flags: cu::CUevent_flags) -> Result<Self> {
        let mut raw = null_mut();
        // SAFETY: the result goes to a local.
        unsafe { call!(context.enter()?, cuEventCreate(&mut raw, flags.0)) }?;
        Ok(Self { context: context.clone(), raw: Shared(raw) })
    }

    /// Places the event after the work queued so far, in place of any earlier recording.
    pub fn record(&self, stream: &Stream) -> Result<()> {
        self.context.require_same("the stream", stream.context())?;
        // SAFETY: both are alive.
        unsafe { call!(stream.enter()?, cuEventRecord(self.raw.0, stream.raw())) }
    }

    /// Makes the later work of `stream` wait for the latest recording so far, if there is one.
    pub fn hold_back(&self, stream: &Stream) -> Result<()> {
        // SAFETY: both are alive.
        unsafe { call!(stream.enter()?, cuStreamWaitEvent(stream.raw(), self.raw.0, 0)) }
    }

    /// Waits until the stream has reached the event.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the event is alive.
        unsafe { call!(self.context.enter()?, cuEventSynchronize(self.raw.0)) }
    }

    /// Waits for both events, and gives the milliseconds from `start` to this one.
    pub fn elapsed_ms(&self, start: &Self) -> Result<f32> {
        self.context.require_same("the start event", &start.context)?;
        start.synchronize()?;
        self.synchronize()?;
        let (api, mut ms) = (self.context.enter()?, 0.0);
        // SAFETY: both are alive, and the result goes to a local.
        unsafe { call!(api, cuEventElapsedTime(&mut ms, start.raw.0, self.raw.0)) }?;
        Ok(ms)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: this is the only owner. The driver allows it while the event is pending.
        self.context.clean_up(|api| unsafe { (api.cuEventDestroy_v2)(self.raw.0) });
    }
}
