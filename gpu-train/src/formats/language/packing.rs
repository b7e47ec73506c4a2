//! Packing documents into rows of one length, so that every batch has the same shape.

use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};

use super::cache::Cache;
use super::{Tokenizer, documents};
use crate::data::Dataset;
use crate::error::{Error, Result};
use crate::formats::{files, text};

/// The target that has no loss.
const IGNORED: i32 = -100;
/// The rows of a small corpus are left part empty, so that there are about this many to hold out from.
const FEWEST_ROWS: u64 = 10;

/// A tokenised corpus, as a [`Dataset`] of rows. Only their places are in memory.
///
/// Plain text runs on from row to row. A sample that has a prompt stays whole, unless it is longer than
/// a row.
#[derive(Debug)]
#[non_exhaustive]
pub struct PackedText {
    /// How many tokens it has.
    pub tokens: u64,
    /// The highest of them, which a model must know.
    pub highest_token: u32,
    /// How many samples with a prompt had to be divided among rows.
    pub divided: usize,
    /// Whether any went through the chat template.
    pub has_chats: bool,
    /// A hash of the tokens.
    pub fingerprint: u64,
    /// What the folder holds that was not read.
    pub skipped: Vec<PathBuf>,
    cache: Cache,
    length: usize,
    rows: Vec<Range<u64>>,
}

/// What [`packed_loss`](gpu_nn::models::LanguageModel::packed_loss) takes, for one row.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PackedRow {
    /// Padded with 0.
    pub tokens: Vec<i32>,
    /// The token after each, or -100 where there is no loss.
    pub targets: Vec<i32>,
    /// The place of each in its document, or in the part of it that is in this row.
    pub positions: Vec<i32>,
}

impl PackedText {
    /// Reads a text file, a file of JSON Lines, or a folder of either, into rows of `length` tokens.
    /// A file with no byte order mark is in `encoding`, or else UTF-8.
    ///
    /// The tokens are kept in the folder that `GPU_TRAIN_CACHE` names, or else in `~/.cache/gpu-train`.
    pub fn read(
        path: impl AsRef<Path>,
        tokenizer: &Tokenizer,
        length: usize,
        encoding: Option<&str>,
    ) -> Result<Self> {
        let path = path.as_ref();
        if length == 0 {
            return Err(Error::Usage("a row must hold at least one token".into()));
        }
        let (paths, skipped) = files_of(path)?;
        let cache = Cache::of(&paths, encoding.map(text::labelled).transpose()?, tokenizer)?;
        let packer =
            Packer::over(&cache, length as u64).map_err(|error| unreadable(&cache, error))?;
        let Packer { rows, divided, highest_token, .. } = packer;
        if rows.is_empty() {
            return Err(Error::data(path, "it holds no text to learn"));
        }
        let Cache { len: tokens, has_chats, hash: fingerprint, .. } = cache;
        Ok(Self {
            tokens,
            highest_token,
            divided,
            has_chats,
            fingerprint,
            skipped,
            cache,
            length,
            rows,
        })
    }
}

fn files_of(path: &Path) -> Result<(Vec<PathBuf>, Vec<PathBuf>)> {
    const KINDS: [&[&str]; 2] = [documents::TEXT, documents::JSON_LINES];
    // In a folder, the first is more often a note about the data, and the second is that of a run.
    let is_wanted = |name: &str| {
        !name.ends_with(".json")
            && name != "metrics.jsonl"
            && KINDS.iter().any(|kind| files::has_extension(name, kind))
    };
    let (paths, skipped) =
        if path.is_dir() { files::walk(path, is_wanted)? } else { (vec![path.into()], Vec::new()) };
    if paths.is_empty() {
        return Err(Error::data(
            path,
            "it holds no .txt, .text, .md, .rst, .jsonl or .ndjson file",
        ));
    }
    match paths.iter().find(|path| path.exists() && !path.is_file()) {
        Some(path) => Err(Error::data(path, "it must be a plain file, since it is read twice")),
        None => Ok((paths, skipped)),
    }
}

fn unreadable(cache: &Cache, error: io::Error) -> Error {
    Error::data(&cache.path, files::unreadable(error))
}

impl Dataset for PackedText {
    type Item = PackedRow;

    fn len(&self) -> usize {
        self.rows.len()
    }

    fn get(&self, index: usize) -> Result<PackedRow> {
        let missing = || Error::Usage(format!("there is no row {index} of {}", self.rows.len()));
        let Range { start, end } = *self.rows[..].get(index).ok_or_else(missing)?;
        let (count, length) = ((end - start) as usize, self.length);
        let words =
            self.cache.read(start, count + 1).map_err(|error| unreadable(&self.cache, error))?;
        let mut row = PackedRow {
            tokens: vec![0; length],
            targets: vec![IGNORED; length],
            positions: vec![0; length],
        };
        for (at, word) in words[..count].iter().enumerate() {
            row.tokens[at] = word.token() as i32;
            if let Some(next) = words[at + 1..].first().filter(|next| next.is_target()) {
                row.targets[at] = next.token() as i32;
            }
            if at > 0 && !word.starts_document() {
                row.positions[at] = row.positions[at - 1] + 1;
            }
        }
        Ok(row)
    }
}

/// Finds the rows, each a range of the cache's words.
#[derive(Default)]
struct Packer {
    length: u64,
    /// How full a row should be.
    fill: u64,
    rows: Vec<Range<u64>>,
    open: Range<u64>,
    divided: usize,
    highest_token: u32,
    /// The rows that may have no target.
    doubtful: Vec<usize>,
}

impl Packer {
    fn over(cache: &Cache, length: u64) -> io::Result<Self> {
        let mut packer =
            Self { length, fill: (cache.len / FEWEST_ROWS).clamp(1, length), ..Self::default() };
        let (mut at, mut has_prompt) = (0, false);
        cache.scan(|words| {
            for word in words {
                if word.starts_document() {
                    packer.add_document(at, std::mem::take(&mut has_prompt));
                }
                packer.highest_token = packer.highest_token.max(word.token());
                (at, has_prompt) = (at + 1, has_prompt || word.is_given());
            }
        })?;
        packer.add_document(at, has_prompt);
        packer.close_at(at, true);

        for &index in &packer.doubtful {
            let row = &mut packer.rows[index];
            if !cache
                .read(row.start + 1, (row.end - row.start) as usize)?
                .iter()
                .any(|it| it.is_target())
            {
                row.end = row.start;
            }
        }
        packer.rows.retain(|row| !row.is_empty());
        Ok(packer)
    }

    /// Adds the document that starts where the open row ends.
    fn add_document(&mut self, end: u64, has_prompt: bool) {
        let mut most = self.fill;
        if has_prompt && end - self.open.start > self.fill {
            self.close_at(self.open.end, true);
            self.divided += usize::from(end - self.open.start > self.length);
            most = self.length;
        }
        while end - self.open.start > most {
            self.close_at(self.open.end.max(self.open.start + most), has_prompt || most == 1);
        }
        self.open.end = end;
    }

    fn close_at(&mut self, end: u64, is_doubtful: bool) {
        if end > self.open.start {
            self.doubtful.extend(is_doubtful.then_some(self.rows.len()));
            self.rows.push(self.open.start..end);
        }
        self.open = end..end;
    }
}
