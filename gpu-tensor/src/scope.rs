//! Settings that hold for a stretch of one thread's work.

use std::cell::Cell;
use std::marker::PhantomData;

use gpu_alloc::{Purpose, Tag};

#[derive(Clone, Copy)]
pub(crate) struct Scope {
    /// Whether ops are recorded for a backward pass.
    pub grad: bool,
    pub full_precision: bool,
    /// Who answers for new memory and for errors, if not the op that is called.
    pub tag: Option<Tag>,
    pub leasing: Leasing,
}

/// Who keeps the recipes that are recorded now, so that their results can be evicted.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Leasing {
    /// The open [`Op`](crate::Op), which is tracked and on the device with this identity.
    Op(usize),
    /// The engine, in case a tracked op comes to depend on them.
    Provisional,
    /// Nobody: they are gradients or parameters.
    Never,
}

thread_local! {
    static SCOPE: Cell<Scope> =
        const { Cell::new(Scope { grad: true, full_precision: false, tag: None, leasing: Leasing::Provisional }) };
}

pub(crate) fn current() -> Scope {
    SCOPE.get()
}

/// Restores the scope that it replaced, on the thread that made it.
pub(crate) struct ScopeGuard(Scope, PhantomData<*const ()>);

impl Drop for ScopeGuard {
    fn drop(&mut self) {
        SCOPE.set(self.0);
    }
}

pub(crate) fn enter(scope: Scope) -> ScopeGuard {
    ScopeGuard(SCOPE.replace(scope), PhantomData)
}

/// The tag for what the call `name` makes now.
#[track_caller]
pub(crate) fn tag(name: &'static str) -> Tag {
    tag_for(Purpose::Activations, name)
}

#[track_caller]
pub(crate) fn tag_for(purpose: Purpose, name: &'static str) -> Tag {
    current().tag.unwrap_or(Tag::here(purpose).with_label(name))
}

/// Makes the call `name` answer for the ops that it is built from, until the guard drops.
#[track_caller]
pub(crate) fn composite(name: &'static str) -> ScopeGuard {
    composite_for(Purpose::Activations, name)
}

#[track_caller]
pub(crate) fn composite_for(purpose: Purpose, name: &'static str) -> ScopeGuard {
    enter(Scope { tag: Some(tag_for(purpose, name)), ..current() })
}

/// Runs `work` without recording anything for a backward pass. It nests, and holds for this
/// thread only.
pub fn no_grad<T>(work: impl FnOnce() -> T) -> T {
    let _scope = enter(Scope { grad: false, ..current() });
    work()
}

/// Whether ops on this thread are being recorded for a backward pass.
pub fn is_grad_enabled() -> bool {
    current().grad
}

/// Runs the products and convolutions of `work`, and later of its gradients, in true `f32`,
/// whatever the device's [`Precision`](crate::Precision), and even if their inputs are `bf16`.
pub fn full_precision<T>(work: impl FnOnce() -> T) -> T {
    let _scope = enter(Scope { full_precision: true, ..current() });
    work()
}

/// Runs `work` with its memory and errors attributed to `label` at the caller's line, so that a
/// layer's insides show as the user's call to the layer. The outermost attribution wins.
#[track_caller]
pub fn attribute<T>(purpose: Purpose, label: &'static str, work: impl FnOnce() -> T) -> T {
    let _scope = composite_for(purpose, label);
    work()
}
