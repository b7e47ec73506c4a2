//! Readers for data files as people save them, and writers for samples.
//!
//! A reader gives the same result however the file was saved, or an [`Error::Data`](crate::Error)
//! that names the file, the place and the cause. It never trusts a size that a header claims.

mod audio;
mod budget;
#[cfg(feature = "sound")]
mod compressed_sound;
mod csv;
pub(crate) mod files;
mod hub;
mod idx;
#[cfg(feature = "language")]
mod language;
mod npy;
#[cfg(feature = "photos")]
mod photo;
#[cfg(feature = "photos")]
mod photos;
mod picture;
mod resample;
mod signature;
#[cfg(test)]
mod tests;
mod text;
mod trajectory;
mod vocabulary;
mod wav;

pub use audio::{Audio, Clip};
pub use budget::Budget;
pub use hub::find_model;
pub use idx::{ImageSet, Images, LabelledImages};
#[cfg(feature = "language")]
pub use language::{PackedRow, PackedText, Tokenizer};
#[cfg(feature = "photos")]
pub use photo::Photo;
#[cfg(feature = "photos")]
pub use photos::Photos;
pub use picture::write_png_grid;
pub use text::Text;
pub use trajectory::Trajectory;
pub use vocabulary::Vocabulary;
pub use wav::write_wav;

/// What a parser gives: the error says what is wrong, and its caller adds the file's name.
type Parsed<T> = Result<T, String>;

/// Returns from a parser with a formatted reason.
macro_rules! refuse {
    ($($reason:tt)*) => { return Err(format!($($reason)*)) };
}
use refuse;

/// Text from a file, fit for a message: short, and with nothing that a terminal would obey.
fn quoted(text: &str) -> String {
    match text.char_indices().nth(40) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}
