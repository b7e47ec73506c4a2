//! Finding a published model on this machine.

use std::path::{Path, PathBuf};
use std::{env, fs};

use crate::error::{Error, Result};

/// The folder of a model: `name` itself, or for one such as `openai-community/gpt2`, where
/// `hf download` has put it in Hugging Face's cache. It downloads nothing.
pub fn find_model(name: impl AsRef<Path>) -> Result<PathBuf> {
    let path = name.as_ref();
    if path.is_dir() {
        return Ok(path.into());
    }
    if path.exists() {
        return Err(Error::data(path, "it is a file: name the folder that holds config.json"));
    }
    let is_word = |part: &str| {
        part.starts_with(char::is_alphanumeric)
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    let name = path.to_str().filter(|it| it.split('/').count() <= 2 && it.split('/').all(is_word));
    let name = name.ok_or_else(|| Error::data(path, "there is no such folder"))?;

    let hub = variable("HF_HUB_CACHE")
        .or_else(|| Some(variable("HF_HOME")?.join("hub")))
        .unwrap_or_else(|| cache_home().join("huggingface/hub"));
    let repository = hub.join(format!("models--{}", name.replace('/', "--")));
    let revision = fs::read_to_string(repository.join("refs/main"));
    let folder = revision.map(|revision| repository.join("snapshots").join(revision.trim()));
    folder.ok().filter(|folder| folder.is_dir()).ok_or_else(|| {
        let hub = hub.display();
        Error::data(
            path,
            format!("it is no folder, and is not in {hub}. Get it with `hf download {name}`"),
        )
    })
}

pub(super) fn cache_home() -> PathBuf {
    variable("XDG_CACHE_HOME").unwrap_or_else(|| env::home_dir().unwrap_or_default().join(".cache"))
}

pub(super) fn variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}
