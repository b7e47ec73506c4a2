//! From a folder of text to a language model's batches.
//!
//! [`documents`] reads the files as a stream, and gives their [`Word`]s to the [`cache`] on disk.
//! [`packing`] then divides that into rows, each of which is read when a batch needs it.

mod cache;
mod chat;
mod documents;
mod packing;
mod tokenizer;

pub use packing::{PackedRow, PackedText};
pub use tokenizer::Tokenizer;

#[cfg(test)]
pub(super) use documents::words_of_line;

/// A token, under two flags.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(transparent)]
pub(super) struct Word(u32);

impl Word {
    const STARTS_DOCUMENT: u32 = 1 << 31;
    /// It is part of a prompt, so the model reads it and is not taught to write it.
    const GIVEN: u32 = 1 << 30;

    fn token(self) -> u32 {
        self.0 & (Self::GIVEN - 1)
    }

    fn starts_document(self) -> bool {
        self.0 & Self::STARTS_DOCUMENT != 0
    }

    fn is_given(self) -> bool {
        self.0 & Self::GIVEN != 0
    }

    fn is_target(self) -> bool {
        !self.starts_document() && !self.is_given()
    }
}
