//! What a block is for, and who asked for it.

use std::{fmt, panic::Location};

/// What a block is used for. Reports group by it; the arena treats all purposes alike.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Purpose {
    /// A model's weights and buffers.
    Parameters,
    /// Values computed by a forward pass.
    Activations,
    /// Values computed by a backward pass.
    Gradients,
    /// An optimizer's moments and counters.
    OptimizerState,
    /// Inputs and targets.
    Data,
    /// Scratch for a kernel or a library.
    Workspace,
    /// Anything else.
    Other,
}

impl fmt::Display for Purpose {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Parameters => "parameters",
            Self::Activations => "activations",
            Self::Gradients => "gradients",
            Self::OptimizerState => "optimizer state",
            Self::Data => "data",
            Self::Workspace => "workspace",
            Self::Other => "other",
        })
    }
}

/// A block's purpose and call site. Prints as `src/main.rs:14 (Linear::new)`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Tag {
    /// What the block is for.
    pub purpose: Purpose,
    /// The line that asked for it.
    pub site: &'static Location<'static>,
    /// The call made on that line, such as `"Linear::new"`, or `""`.
    pub label: &'static str,
}

impl Tag {
    /// A tag for the caller's line, with no label.
    #[track_caller]
    #[inline]
    pub const fn here(purpose: Purpose) -> Self {
        Self { purpose, site: Location::caller(), label: "" }
    }

    /// This tag with another purpose.
    #[must_use]
    pub const fn with_purpose(self, purpose: Purpose) -> Self {
        Self { purpose, ..self }
    }

    /// This tag with another label.
    #[must_use]
    pub const fn with_label(self, label: &'static str) -> Self {
        Self { label, ..self }
    }
}

impl fmt::Display for Tag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.site.file(), self.site.line())?;
        if self.label.is_empty() { Ok(()) } else { write!(f, " ({})", self.label) }
    }
}
