//! Running a user's code while a device's mutex is held.
//!
//! Such code that used a device would wait for itself. So on its thread, whatever would take a
//! lock unwinds to [`confine`] instead, and whatever is dropped is released after the mutex is.

use std::cell::{Cell, RefCell};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use super::Device;
use crate::engine::Engine;
use crate::scope::{self, Leasing, Scope};

thread_local! {
    static CONFINED: Cell<bool> = const { Cell::new(false) };
    /// Apart from the list, since this can still be read while the thread is ending.
    static ANY_POSTPONED: Cell<bool> = const { Cell::new(false) };
    static POSTPONED: RefCell<Vec<Box<dyn FnOnce()>>> = const { RefCell::new(Vec::new()) };
}

/// What [`refuse_if_confined`] unwinds with.
struct Refusal;

/// Runs `body`, or says what it did instead of returning.
pub(crate) fn confine<T>(body: impl FnOnce() -> T) -> Result<T, String> {
    let _scope = scope::enter(Scope { grad: false, leasing: Leasing::Never, ..scope::current() });
    CONFINED.set(true);
    let outcome = catch_unwind(AssertUnwindSafe(body)).map_err(|payload| {
        let literal = payload.downcast_ref::<&str>().copied();
        match literal.or(payload.downcast_ref::<String>().map(String::as_str)) {
            Some(message) => format!("panicked: {message}"),
            None if payload.is::<Refusal>() => {
                "used a tensor, a parameter or a device, which a running kernel cannot".into()
            }
            None => "panicked".into(),
        }
    });
    CONFINED.set(false);
    outcome
}

/// Comes before the taking of any lock that may be held while a kernel runs.
#[inline]
pub(crate) fn refuse_if_confined() {
    if CONFINED.get() {
        resume_unwind(Box::new(Refusal));
    }
}

#[inline]
pub(super) fn any_postponed() -> bool {
    ANY_POSTPONED.get()
}

pub(super) fn run_postponed() {
    if ANY_POSTPONED.replace(false) {
        POSTPONED.take().into_iter().for_each(|release| release());
    }
}

impl Device {
    /// How a `Drop` reaches the engine, since it must neither unwind nor wait for itself.
    #[inline]
    pub(crate) fn release(&self, release: impl FnOnce(&mut Engine) + 'static) {
        if !CONFINED.get() {
            return release(&mut self.engine());
        }
        let device = self.clone();
        POSTPONED.with_borrow_mut(|list| list.push(Box::new(move || device.release(release))));
        ANY_POSTPONED.set(true);
    }
}
