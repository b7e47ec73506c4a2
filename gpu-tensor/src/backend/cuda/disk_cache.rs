//! Compiled kernels on disk, shared between processes.
//!
//! An entry is a checksum, its whole key, and the kernel. It appears by a rename, so no reader sees
//! half of one. Any failure only means compiling again.

use std::hash::BuildHasher;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use rustc_hash::FxBuildHasher;

pub(super) struct DiskCache {
    folder: Option<PathBuf>,
}

impl DiskCache {
    /// `GPU_TENSOR_CACHE`, which turns the cache off if it is empty, or else the user's cache folder.
    pub fn locate() -> Self {
        let set =
            |name: &str| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let folder = match env::var_os("GPU_TENSOR_CACHE") {
            Some(_) => set("GPU_TENSOR_CACHE"),
            None => set("XDG_CACHE_HOME")
                .or_else(|| Some(set("HOME")?.join(".cache")))
                .map(|home| home.join("gpu-tensor")),
        };
        Self { folder }
    }

    pub fn get_or_insert<E>(
        &self,
        key: &str,
        make: impl FnOnce() -> Result<Vec<u8>, E>,
    ) -> Result<Vec<u8>, E> {
        let Some(folder) = &self.folder else { return make() };
        let path = folder.join(format!("{:016x}.kernel", FxBuildHasher.hash_one(key)));
        if let Some(contents) = read(&path, key) {
            return Ok(contents);
        }
        make().inspect(|contents| _ = write(folder, &path, key, contents))
    }
}

fn checksum(entry: &[u8]) -> [u8; 8] {
    FxBuildHasher.hash_one(entry).to_le_bytes()
}

fn read(path: &Path, key: &str) -> Option<Vec<u8>> {
    let file = fs::read(path).ok()?;
    let (_, entry) = file.split_first_chunk().filter(|(sum, entry)| **sum == checksum(entry))?;
    Some(entry.strip_prefix(key.as_bytes())?.strip_prefix(b"\0")?.to_vec())
}

fn write(folder: &Path, path: &Path, key: &str, contents: &[u8]) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    let entry = [key.as_bytes(), b"\0", contents].concat();
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(&checksum(&entry))?;
    file.write_all(&entry)?;
    file.persist(path)?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn get(cache: &DiskCache, key: &str, made: &[u8]) -> Vec<u8> {
        cache.get_or_insert::<()>(key, || Ok(made.to_vec())).unwrap()
    }

    #[test]
    fn an_entry_is_made_once_for_each_key() {
        let folder = tempfile::tempdir().unwrap();
        let cache = DiskCache { folder: Some(folder.path().join("new")) };
        assert_eq!(get(&cache, "a", b"first"), b"first");
        assert_eq!(get(&cache, "a", b"second"), b"first");
        assert_eq!(get(&cache, "b", b"third"), b"third");
    }

    #[test]
    fn a_damaged_entry_is_made_again() {
        let folder = tempfile::tempdir().unwrap();
        let cache = DiskCache { folder: Some(folder.path().into()) };
        get(&cache, "key", b"kernel");
        let path = fs::read_dir(folder.path()).unwrap().next().unwrap().unwrap().path();
        let whole = fs::read(&path).unwrap();
        for place in 0..whole.len() {
            let mut flipped = whole.clone();
            flipped[place] ^= 1;
            for damaged in [&flipped[..], &whole[..place]] {
                fs::write(&path, damaged).unwrap();
                assert_eq!(get(&cache, "key", b"fresh"), b"fresh");
                assert_eq!(get(&cache, "key", b"unused"), b"fresh");
            }
        }
    }

    #[test]
    fn a_folder_that_cannot_be_written_only_costs_time() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let cache = DiskCache { folder: Some(file.path().join("below a file")) };
        assert_eq!(get(&cache, "key", b"first"), b"first");
        assert_eq!(get(&cache, "key", b"second"), b"second");
    }

    #[test]
    fn many_writers_never_show_half_an_entry() {
        let folder = tempfile::tempdir().unwrap();
        let cache = DiskCache { folder: Some(folder.path().into()) };
        std::thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| {
                    for key in 0..50u8 {
                        assert_eq!(get(&cache, &key.to_string(), &[key; 50_000]), [key; 50_000]);
                    }
                });
            }
        });
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 50);
    }
}
