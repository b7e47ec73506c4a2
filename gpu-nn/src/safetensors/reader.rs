//! Opening a file, and trusting nothing in its header.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use gpu_tensor::{DType, Device, Tensor};
use safetensors::tensor::{Metadata, TensorInfo};

use super::{Error, Load, MAX_HEADER_BYTES, Result, elements, foreign};

/// An open file whose header has been checked. Entries are read only when they are asked for.
#[derive(Debug)]
pub struct Reader {
    pub(crate) path: PathBuf,
    file: File,
    data_start: u64,
    entries: BTreeMap<String, TensorInfo>,
    metadata: BTreeMap<String, String>,
}

impl Reader {
    /// Opens the file, and checks that its entries fill it exactly.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        Self::check(path).map_err(|error| match (&error, foreign::identify(path)) {
            (Error::Invalid { .. }, Some(kind)) => {
                Error::invalid(path, format!("not a safetensors file: it looks like {kind}"))
            }
            _ => error,
        })
    }

    fn check(path: &Path) -> Result<Self> {
        let invalid = |why| Error::invalid(path, format!("not a valid safetensors file: {why}"));
        // Opening a pipe could wait for ever.
        if !fs::metadata(path).map_err(Error::io(path))?.is_file() {
            return Err(invalid("it is a folder, a pipe or a device".into()));
        }
        let file = File::open(path).map_err(Error::io(path))?;
        let file_len = file.metadata().map_err(Error::io(path))?.len();

        let mut word = [0; 8];
        let Some(rest) = file_len.checked_sub(8) else {
            return Err(invalid(format!("it has only {file_len} bytes")));
        };
        file.read_exact_at(&mut word, 0).map_err(Error::io(path))?;
        let header_len = u64::from_le_bytes(word);
        if header_len > rest.min(MAX_HEADER_BYTES) {
            return Err(invalid(format!(
                "it claims a header of {header_len} bytes, but {rest} follow, \
                 and {MAX_HEADER_BYTES} are the limit"
            )));
        }
        let mut header = vec![0; header_len as usize];
        file.read_exact_at(&mut header, 8).map_err(Error::io(path))?;
        // Parsing also checks each size against its shape, and that entries lie end to end.
        let header: Metadata = serde_json::from_slice(&header)
            .map_err(|error| invalid(format!("its header is wrong: {error}")))?;

        let (claimed, held) = (header.data_len() as u64, rest - header_len);
        if claimed != held {
            let fault = if claimed > held { "it is cut short" } else { "it is too long" };
            return Err(invalid(format!("{fault}, with {held} bytes of data for {claimed}")));
        }
        let entries = header.tensors().into_iter().map(|(name, info)| (name, info.clone()));
        Ok(Self {
            path: path.into(),
            file,
            data_start: 8 + header_len,
            entries: entries.collect(),
            metadata: header.metadata().clone().into_iter().flatten().collect(),
        })
    }

    /// The names of its entries, sorted.
    pub fn names(&self) -> impl ExactSizeIterator<Item = &str> {
        self.entries.keys().map(String::as_str)
    }

    /// The text that was saved beside the entries.
    pub fn metadata(&self) -> &BTreeMap<String, String> {
        &self.metadata
    }

    /// The shape of an entry.
    pub fn shape(&self, name: &str) -> Result<&[usize]> {
        Ok(&self.entry(name)?.shape)
    }

    /// The type that [`Reader::tensor`] gives an entry.
    pub fn dtype(&self, name: &str) -> Result<DType> {
        Ok(elements::holding(self.entry(name)?.dtype))
    }

    /// The bytes of an entry, as the file has them.
    pub fn bytes(&self, name: &str) -> Result<Vec<u8>> {
        let (start, end) = self.entry(name)?.data_offsets;
        let mut bytes = elements::reserve(end - start).map_err(|why| self.bad_entry(name, why))?;
        bytes.resize(end - start, 0);
        let read = self.file.read_exact_at(&mut bytes, self.data_start + start as u64);
        read.map(|()| bytes).map_err(Error::io(&self.path))
    }

    /// An entry as a new tensor. Types that tensors lack are widened, so `f16` gives `f32`.
    #[track_caller]
    pub fn tensor(&self, name: &str, device: &Device) -> Result<Tensor> {
        let entry = self.entry(name)?;
        let dtype = elements::holding(entry.dtype);
        Ok(Tensor::from_bytes(&self.converted(name, dtype)?, dtype, &entry.shape, device)?)
    }

    /// Starts a load of entries into parameters.
    pub fn load(&self) -> Load<'_> {
        Load::new(self)
    }

    pub(crate) fn converted(&self, name: &str, dtype: DType) -> Result<Vec<u8>> {
        elements::convert(self.bytes(name)?, self.entry(name)?.dtype, dtype)
            .map_err(|why| self.bad_entry(name, why))
    }

    fn entry(&self, name: &str) -> Result<&TensorInfo> {
        self.entries.get(name).ok_or_else(|| self.bad_entry(name, "is missing".into()))
    }

    fn bad_entry(&self, name: &str, why: String) -> Error {
        Error::invalid(&self.path, format!("the entry {name:?} {why}"))
    }
}
