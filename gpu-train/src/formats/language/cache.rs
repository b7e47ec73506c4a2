//! The tokens of a corpus on disk, so that they need not fit in memory and are made only once.
//!
//! A file is named by a hash of the data and the tokenizer. It holds the words, and then two `u64`s:
//! whether any were chats, and their hash. One that is damaged is made again.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use encoding_rs::Encoding;
use xxhash_rust::xxh3::Xxh3Default;

use super::{Tokenizer, Word, documents};
use crate::error::{Error, Result};
use crate::formats::{files, hub};

/// It must change whenever the same data would give other words.
const VERSION: u8 = 1;
const TRAILER_BYTES: u64 = 16;
const WORDS_A_READ: usize = 1 << 18;

#[derive(Debug)]
pub struct Cache {
    pub path: PathBuf,
    file: File,
    /// In words.
    pub len: u64,
    pub hash: u64,
    pub has_chats: bool,
}

impl Cache {
    pub fn of(
        paths: &[PathBuf],
        encoding: Option<&'static Encoding>,
        tokenizer: &Tokenizer,
    ) -> Result<Self> {
        let mut key = Xxh3Default::new();
        key.update(format!("{VERSION} {} {encoding:?}", tokenizer.fingerprint).as_bytes());
        for path in paths {
            let len = File::open(path).and_then(|mut file| io::copy(&mut file, &mut key));
            let len = len.map_err(|error| Error::data(path, files::unreadable(error)))?;
            key.update(bytemuck::bytes_of(&[len, documents::is_json_lines(path).into()]));
        }
        let folder =
            hub::variable("GPU_TRAIN_CACHE").unwrap_or_else(|| hub::cache_home().join("gpu-train"));
        let path = folder.join(format!("{:032x}.tokens", key.digest128()));
        let failed = |error| {
            Error::write(&path, format!("{error}. GPU_TRAIN_CACHE can name another folder"))
        };
        if let Ok(cache) = Self::open(&path) {
            return Ok(cache);
        }

        fs::create_dir_all(&folder).map_err(failed)?;
        let file = File::options().append(true).create(true).open(&path).map_err(failed)?;
        // Ranks come here together, and the first does the work. Some file systems have no locks.
        let _ = file.lock();
        if let Ok(cache) = Self::open(&path) {
            return Ok(cache);
        }
        file.set_len(0).map_err(failed)?;
        let (mut writer, mut hasher) = (BufWriter::new(&file), Xxh3Default::new());
        let made = documents::tokenise(paths, encoding, tokenizer, |words| {
            hasher.update(bytemuck::cast_slice(words));
            writer.write_all(bytemuck::cast_slice(words)).map_err(failed)
        });
        let ended = made.and_then(|has_chats| {
            let trailer = [has_chats.into(), hasher.digest()];
            writer
                .write_all(bytemuck::bytes_of(&trailer))
                .and_then(|()| writer.flush())
                .map_err(failed)
        });
        ended.inspect_err(|_| drop(fs::remove_file(&path)))?;
        Self::open(&path).map_err(failed)
    }

    fn open(path: &Path) -> io::Result<Self> {
        let (file, mut trailer) = (File::open(path)?, [0u64; 2]);
        let bytes = file.metadata()?.len().saturating_sub(TRAILER_BYTES);
        file.read_exact_at(bytemuck::bytes_of_mut(&mut trailer), bytes)?;
        let (len, [has_chats, hash]) = (bytes / size_of::<Word>() as u64, trailer);
        let (cache, mut hasher) = (
            Self { path: path.into(), file, len, hash, has_chats: has_chats == 1 },
            Xxh3Default::new(),
        );
        cache.scan(|words| hasher.update(bytemuck::cast_slice(words)))?;
        if hasher.digest() == hash { Ok(cache) } else { Err(io::ErrorKind::InvalidData.into()) }
    }

    /// Up to `count` words, from number `start` on.
    pub fn read(&self, start: u64, count: usize) -> io::Result<Vec<Word>> {
        let mut words = vec![Word(0); (count as u64).min(self.len - start) as usize];
        self.file.read_exact_at(
            bytemuck::cast_slice_mut(&mut words),
            start * size_of::<Word>() as u64,
        )?;
        Ok(words)
    }

    /// Shows `visit` all the words, some at a time.
    pub fn scan(&self, mut visit: impl FnMut(&[Word])) -> io::Result<()> {
        (0..self.len)
            .step_by(WORDS_A_READ)
            .try_for_each(|start| self.read(start, WORDS_A_READ).map(|it| visit(&it)))
    }
}
