//! Reading files and folders within limits.

use std::collections::{HashSet, VecDeque};
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use gpu_tensor::ByteSize;

use super::{Parsed, refuse, signature};
use crate::error::{Error, Result};

/// So that a search of the wrong folder ends soon.
const MAX_ENTRIES: usize = 2_000_000;

/// Parses the whole of a file that is not empty and not over `limit`.
pub(super) fn parse<T>(
    path: &Path,
    limit: ByteSize,
    parser: impl FnOnce(&[u8]) -> Parsed<T>,
) -> Result<T> {
    let bytes = read(path, limit).map_err(|reason| Error::data(path, reason))?;
    parser(&bytes).map_err(|reason| match signature::identify(&bytes) {
        Some(kind) => Error::data(path, format!("{reason}. It looks like {kind}")),
        None => Error::data(path, reason),
    })
}

fn read(path: &Path, limit: ByteSize) -> Parsed<Vec<u8>> {
    if path.is_dir() {
        refuse!("it is a folder, and a file is needed");
    }
    let file = File::open(path).map_err(unreadable)?;
    let mut size = file.metadata().map_err(unreadable)?.len() as usize;
    let mut bytes = Vec::new();
    if size <= limit.0 {
        bytes.reserve_exact(size);
        // A pipe has no size until it has been read.
        size = file.take(limit.0 as u64 + 1).read_to_end(&mut bytes).map_err(unreadable)?;
    }
    match size {
        0 => refuse!("it is empty"),
        _ if size > limit.0 => refuse!("it is over {limit}, the limit for this kind of file"),
        _ => Ok(bytes),
    }
}

pub(super) fn unreadable(error: io::Error) -> String {
    format!("cannot read it: {error}")
}

/// The files in and below `folder` that are `wanted`, and then the rest: shallowest first, then by
/// name. Hidden ones, such as the `._` twins that macOS puts in archives, are never wanted, and a
/// hidden folder is not entered. Links are followed, to each folder once.
pub fn walk(folder: &Path, wanted: fn(&str) -> bool) -> Result<(Vec<PathBuf>, Vec<PathBuf>)> {
    let (mut files, mut skipped, mut seen, mut entries) = (vec![], vec![], HashSet::new(), 0);
    let mut waiting = VecDeque::from([folder.to_owned()]);
    while let Some(next) = waiting.pop_front() {
        let failed = |error| Error::data(&next, unreadable(error));
        if !seen.insert(next.canonicalize().map_err(failed)?) {
            continue;
        }
        let mut paths = Vec::new();
        for entry in fs::read_dir(&next).map_err(failed)? {
            entries += 1;
            if entries > MAX_ENTRIES {
                let reason = format!("it holds over {MAX_ENTRIES} files, the limit for a folder");
                return Err(Error::data(folder, reason));
            }
            let entry = entry.map_err(failed)?;
            paths.push((entry.file_name(), entry.file_type().is_ok_and(|kind| kind.is_file())));
        }
        paths.sort();
        for (name, is_plain_file) in paths {
            let path = next.join(name);
            match lowercase_name(&path) {
                name if name.starts_with('.') => skipped.push(path),
                _ if !is_plain_file && path.is_dir() => waiting.push_back(path),
                name if wanted(&name) => files.push(path),
                _ => skipped.push(path),
            }
        }
    }
    Ok((files, skipped))
}

/// Whether the name of a file ends in a dot and one of `extensions`.
pub fn has_extension(name: &str, extensions: &[&str]) -> bool {
    name.rsplit_once('.').is_some_and(|(_, own)| extensions.contains(&own))
}

/// The last part of a path, in lower case.
pub fn lowercase_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().to_lowercase()
}

/// Writes a file whole, or leaves the old one. A link, a pipe or a terminal is written through.
pub fn write(path: &Path, bytes: &[u8]) -> Result<()> {
    let failed = |error| Error::write(path, error);
    if path.symlink_metadata().is_ok_and(|found| !found.is_file()) {
        return fs::write(path, bytes).map_err(failed);
    }
    let draft = path.with_added_extension(format!("{}.partial", std::process::id()));
    fs::write(&draft, bytes).and_then(|()| fs::rename(&draft, path)).map_err(|error| {
        let _ = fs::remove_file(&draft);
        failed(error)
    })
}
