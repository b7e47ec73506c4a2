//! The JPEG and PNG files of a folder.

use std::path::{Path, PathBuf};

use rayon::prelude::*;

use super::{Photo, files};
use crate::error::{Error, Result};

/// How many bad files an error names.
const NAMED: usize = 20;

/// Images to be [read](Photo::read) when they are needed.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Photos {
    /// In an order that depends only on their names. There may be none.
    pub files: Vec<PathBuf>,
    /// What the folder holds that is hidden, or not named as a JPEG or PNG file.
    pub skipped: Vec<PathBuf>,
}

impl Photos {
    /// Lists those in and below a folder, or takes one file. It decodes none, but fails with the names
    /// of those that are no images, too large or cut short.
    pub fn list(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let is_photo =
            |name: &str| files::has_extension(name, &["jpg", "jpeg", "jpe", "jfif", "png"]);
        let (files, skipped) = if path.is_dir() {
            files::walk(path, is_photo)?
        } else {
            (vec![path.into()], Vec::new())
        };
        let mut faults: Vec<_> =
            files.par_iter().filter_map(|file| Photo::check(file).err()).collect();
        match faults.len() {
            0 => Ok(Self { files, skipped }),
            1 => Err(faults.remove(0)),
            count => {
                let list: String =
                    faults.iter().take(NAMED).map(|fault| format!("\n  {fault}")).collect();
                let which = if count > NAMED { ", among them" } else { "" };
                Err(Error::data(path, format!("{count} images cannot be read{which}:{list}")))
            }
        }
    }
}
