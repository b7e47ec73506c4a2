//! Writing a file one tensor at a time, and putting it in place only when it is whole.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashSet};
use std::fs::{self, File, Permissions};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use gpu_tensor::{Parameter, Tensor};
use serde_json::{Map, json};

use super::{Error, MAX_HEADER_BYTES, Result, elements, prefixed};
use crate::Module;

/// The one key of a header that is not an entry.
const METADATA: &str = "__metadata__";

/// The contents of a file, from any number of modules, parameters and tensors. The same contents
/// always give the same bytes.
#[derive(Debug, Default)]
#[must_use = "nothing is written until it is saved"]
pub struct Writer {
    entries: Vec<(String, Tensor)>,
    parameters: HashSet<Parameter>,
    metadata: BTreeMap<String, String>,
}

impl Writer {
    /// No entries yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds the weights and buffers of `module`, as they are now, named after `prefix` and a dot
    /// unless that is empty. A tied one is added once, under the first name that it is given.
    pub fn module(self, prefix: &str, module: &(impl Module + ?Sized)) -> Self {
        self.parameters(prefix, module.named_state())
    }

    /// Adds any named parameters, such as an optimizer's state, likewise.
    pub fn parameters(
        mut self,
        prefix: &str,
        state: impl IntoIterator<Item = (String, Parameter)>,
    ) -> Self {
        for (name, parameter) in prefixed(prefix, state) {
            if self.parameters.insert(parameter.clone()) {
                self.entries.push((name, parameter.tensor()));
            }
        }
        self
    }

    /// Adds a tensor.
    pub fn tensor(mut self, name: impl Into<String>, tensor: &Tensor) -> Self {
        self.entries.push((name.into(), tensor.clone()));
        self
    }

    /// Sets a piece of text to go beside the entries.
    pub fn metadata(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.metadata.insert(key.into(), value.into());
        self
    }

    /// The entries so far, in the order in which they were added.
    pub fn entries(&self) -> impl ExactSizeIterator<Item = (&str, &Tensor)> {
        self.entries.iter().map(|(name, tensor)| (name.as_str(), tensor))
    }

    /// Writes the file, with one tensor at a time on the host.
    ///
    /// Even after a kill or a full disk, `path` holds the old file or the new one. A kill can leave
    /// a hidden `.partial` file beside it.
    pub fn save(mut self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        // The widest elements go first, which aligns every entry for readers that map the file.
        self.entries.sort_by_key(|(_, tensor)| Reverse(tensor.dtype().size()));
        let header = self.header().map_err(|reason| Error::invalid(path, reason))?;
        replace(path, |file| {
            let mut write = |bytes: &[u8]| file.write_all(bytes).map_err(Error::io(path));
            write(&(header.len() as u64).to_le_bytes())?;
            write(&header)?;
            self.entries.into_iter().try_for_each(|(_, tensor)| write(&tensor.to_bytes()?))
        })
    }

    fn header(&self) -> Result<Vec<u8>, String> {
        let (mut header, mut end) = (Map::new(), 0usize);
        header.insert(METADATA.into(), json!(self.metadata));
        for (name, tensor) in &self.entries {
            let (dtype, start) = (tensor.dtype(), end);
            let stored = elements::stored_as(dtype).ok_or(format!("{dtype} cannot be saved"))?;
            end = start.saturating_add(tensor.len() * dtype.size());
            let entry =
                json!({"dtype": stored, "shape": tensor.shape(), "data_offsets": [start, end]});
            if header.insert(name.clone(), entry).is_some() {
                return Err(format!("the name {name:?} is already taken"));
            }
        }
        let mut bytes = json!(header).to_string().into_bytes();
        bytes.resize(bytes.len().next_multiple_of(8), b' ');
        match bytes.len() as u64 {
            0..=MAX_HEADER_BYTES => Ok(bytes),
            len => Err(format!("a header of {len} bytes is over the limit of {MAX_HEADER_BYTES}")),
        }
    }
}

/// Replaces the file at `path`, or that a link there leads to, with what `write` writes.
pub(crate) fn replace(path: &Path, write: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
    let failed = Error::io(path);
    let target = fs::canonicalize(path).or_else(|_| std::path::absolute(path)).map_err(&failed)?;
    let old = fs::metadata(&target).ok();
    let folder = target.parent().filter(|_| old.as_ref().is_none_or(fs::Metadata::is_file));
    let folder = folder.ok_or_else(|| failed(io::Error::other("not a regular file")))?;

    // The umask narrows these as it does for any new file.
    let permissions = old.map_or(Permissions::from_mode(0o666), |old| old.permissions());
    let mut builder = tempfile::Builder::new();
    builder.prefix(".").suffix(".partial").permissions(permissions);
    let temporary = builder.tempfile_in(folder).map_err(&failed)?;
    let mut buffered = BufWriter::new(temporary.as_file());
    write(&mut buffered)?;
    buffered.into_inner().map_err(io::Error::from).and_then(File::sync_all).map_err(&failed)?;
    temporary.persist(&target).map_err(|refusal| failed(refusal.error))?;
    // The rename survives a power cut only once the folder is synced. Some file systems cannot do
    // that, and the file is in place either way.
    let _ = File::open(folder).and_then(|folder| folder.sync_all());
    Ok(())
}
