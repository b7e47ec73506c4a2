//! Walking a module's tree.

use std::fmt::{Display, Write};

use gpu_tensor::Parameter;

use super::{Mode, Module};

/// A leaf of the tree.
pub(super) enum Part<'a> {
    Parameter(&'a Parameter),
    Mode(&'a Mode),
}

/// What [`Module::visit`] shows its children to. It keeps track of their dotted names.
pub struct Visitor<'a> {
    path: String,
    found: &'a mut dyn FnMut(&str, Part<'_>),
}

impl Visitor<'_> {
    /// Visits `child` under `name`. An empty name adds nothing to the path.
    pub fn child<M: Module + ?Sized>(&mut self, name: &str, child: &M) {
        if name.is_empty() { child.visit(self) } else { self.under(name, child) }
    }

    pub(super) fn under(&mut self, name: impl Display, child: &(impl Module + ?Sized)) {
        let parent = self.path.len();
        let dot = if parent == 0 { "" } else { "." };
        // Writing to a string cannot fail.
        let _ = write!(self.path, "{dot}{name}");
        child.visit(self);
        self.path.truncate(parent);
    }
}

/// Calls `found` on each leaf of `module`, with its name.
pub(super) fn walk(module: &(impl Module + ?Sized), mut found: impl FnMut(&str, Part<'_>)) {
    module.visit(&mut Visitor { path: String::new(), found: &mut found });
}

impl Module for Parameter {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        (visitor.found)(&visitor.path, Part::Parameter(self));
    }

    fn visit_mut(&mut self, visit: &mut dyn FnMut(&mut Parameter)) {
        visit(self);
    }
}

impl Module for Mode {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        (visitor.found)(&visitor.path, Part::Mode(self));
    }

    fn visit_mut(&mut self, _: &mut dyn FnMut(&mut Parameter)) {}
}
