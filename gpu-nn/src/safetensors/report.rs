//! What a load did with each name.

use std::fmt::{self, Display, Formatter};

/// What was loaded and what was not. The file's names are given as they are after renaming.
/// Displaying it names the first few of each kind.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Report {
    /// Set from the file, in the model's order.
    pub loaded: Vec<String>,
    /// In the model, but not in the file.
    pub missing: Vec<String>,
    /// In the file, but not in the model.
    pub extra: Vec<String>,
    /// In both, with different shapes.
    pub misshapen: Vec<Misshapen>,
    /// In either, and left out by the filter. Sorted.
    pub skipped: Vec<String>,
}

/// An entry whose shape is not that of its parameter.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Misshapen {
    /// The name of both.
    pub name: String,
    /// The entry's shape.
    pub in_file: Vec<usize>,
    /// The parameter's shape.
    pub in_model: Vec<usize>,
}

/// Of each kind. A wrong prefix makes every entry differ, and a few show that as well as all.
const NAMES_SHOWN: usize = 8;

/// A count of what was loaded, and then a line for each kind of thing that was not.
impl Display for Report {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{} entries loaded", self.loaded.len())?;
        let misshapen = self.misshapen.iter().map(|Misshapen { name, in_file, in_model }| {
            format!("{name} ({in_file:?} in the file, {in_model:?} in the model)")
        });
        let kinds = [
            ("missing from the file", &self.missing),
            ("not in the model", &self.extra),
            ("of another shape", &misshapen.collect()),
            ("filtered out", &self.skipped),
        ];
        for (kind, names) in kinds.into_iter().filter(|(_, names)| !names.is_empty()) {
            let (shown, rest) = names.split_at(names.len().min(NAMES_SHOWN));
            // Names from a file may hold control characters.
            write!(f, "\n  {kind}: {}", shown.join(", ").escape_debug())?;
            if !rest.is_empty() {
                write!(f, " and {} more", rest.len())?;
            }
        }
        Ok(())
    }
}
