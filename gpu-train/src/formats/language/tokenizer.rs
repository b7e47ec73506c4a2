//! A published model's tokenizer.

use std::collections::BTreeMap;
use std::path::Path;
use std::{fmt, slice};

use gpu_tensor::ByteSize;
use serde_json::{Map, Value};
use xxhash_rust::xxh3::Xxh3Default;

use super::chat::Template;
use crate::error::{Error, Result};
use crate::formats::{Parsed, files, quoted};

const MAX_FILE: ByteSize = ByteSize(256 << 20);

/// Turns text and chats into tokens as transformers does, and tokens back into text.
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    /// What goes before a text, and after it.
    pub(super) start: Vec<u32>,
    pub(super) end: u32,
    /// Only chats need one, so its absence or its fault waits until then.
    pub(super) template: Parsed<Template>,
    /// Of all that it was read from.
    pub(super) fingerprint: u64,
}

impl Tokenizer {
    /// The files of a model's folder that describe it. Only the first must be there.
    pub const FILES: &[&str] = &[
        "tokenizer.json",
        "tokenizer_config.json",
        "special_tokens_map.json",
        "chat_template.jinja",
    ];

    /// Reads it from a model's folder.
    pub fn read(folder: impl AsRef<Path>) -> Result<Self> {
        let (folder, mut hasher) = (folder.as_ref(), Xxh3Default::new());
        let mut text_of = |name: &str| {
            let path =
                Some(folder.join(name)).filter(|path| path.exists() || name == Self::FILES[0]);
            let read = |bytes: &[u8]| {
                hasher.update(bytes);
                String::from_utf8(bytes.into()).map_err(|error| error.to_string())
            };
            path.map(|path| files::parse(&path, MAX_FILE, read)).transpose()
        };
        let invalid = |reason: String| Error::data(folder.join(Self::FILES[0]), reason);
        let parsed = text_of(Self::FILES[0])?.unwrap_or_default().parse::<tokenizers::Tokenizer>();
        let mut inner = parsed.map_err(|error| invalid(format!("it is no tokenizer: {error}")))?;
        inner.with_padding(None).with_truncation(None).map_err(|it| invalid(it.to_string()))?;

        let mut settings = Map::new();
        for name in ["config.json", "special_tokens_map.json", "tokenizer_config.json"] {
            let object = text_of(name)?.map(|text| serde_json::from_str::<Map<_, _>>(&text));
            let object =
                object.transpose().map_err(|error| Error::data(folder.join(name), error))?;
            settings.extend(object.into_iter().flatten().filter(|(_, value)| !value.is_null()));
        }
        let named = named_tokens(&settings, &inner);
        let end = named.get("eos_token").and_then(|text| inner.token_to_id(text));
        let end = end.ok_or_else(|| Error::data(folder, "it names no token that ends a text"))?;
        let source = text_of("chat_template.jinja")?.or_else(|| default_template(&settings));
        let source = source.ok_or_else(|| {
            "the model has no chat template: use `text`, or `prompt` and `completion`".into()
        });
        let added = BTreeMap::from_iter(inner.get_added_tokens_decoder());
        let marks = added.into_values().map(|token| token.content).collect();
        let template = source.and_then(|source| Template::new(&source, named, marks));

        let marked = inner.encode("a", true).map_err(|error| invalid(error.to_string()))?;
        let added = marked.get_special_tokens_mask().iter().take_while(|&&mark| mark == 1).count();
        let start = marked.get_ids()[..added].into();
        Ok(Self { inner, start, end, template, fingerprint: hasher.digest() })
    }

    /// The tokens of `text`, after any that the model expects at the start.
    pub fn encode(&self, text: &str) -> Result<Vec<i64>> {
        let own = self.bare(text).map_err(Error::Usage)?;
        Ok(self.start.iter().chain(own.get_ids()).map(|&token| token.into()).collect())
    }

    /// The tokens of a chat through the model's template, up to where its next answer begins. Each
    /// message is a role, such as `user`, and its content.
    pub fn encode_chat(&self, messages: &[(&str, &str)]) -> Result<Vec<i64>> {
        let message = |&(role, content): &(&str, &str)| minijinja::context! { role, content };
        let messages = Vec::from_iter(messages.iter().map(message));
        let encode = || self.bare(&self.template.as_ref()?.render(&messages, None, true)?);
        Ok(encode().map_err(Error::Usage)?.get_ids().iter().map(|&token| token.into()).collect())
    }

    /// The text of `tokens`, without the special ones.
    pub fn decode(&self, tokens: &[i64]) -> Result<String> {
        let tokens = Vec::from_iter(tokens.iter().filter_map(|&token| token.try_into().ok()));
        self.inner.decode(&tokens, true).map_err(|error| Error::Usage(error.to_string()))
    }

    /// With nothing added, and with each token's bytes in `text`.
    pub(super) fn bare(&self, text: &str) -> Parsed<tokenizers::Encoding> {
        let encoded = self.inner.encode(text, false);
        encoded.map_err(|error| format!("{} cannot be tokenised: {error}", quoted(text)))
    }
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tokenizer").finish_non_exhaustive()
    }
}

/// The texts of `eos_token` and its like. The tokenizer's files give those, and the model's only numbers.
fn named_tokens(
    settings: &Map<String, Value>,
    inner: &tokenizers::Tokenizer,
) -> BTreeMap<String, String> {
    let text_of = |name: &str| match settings.get(name) {
        Some(token) => Some(token.as_str().or(token["content"].as_str())?.into()),
        None => {
            let numbers = settings.get(&format!("{name}_id"))?;
            let numbers = numbers.as_array().map_or(slice::from_ref(numbers), Vec::as_slice);
            inner.id_to_token(numbers.first()?.as_u64()?.try_into().ok()?)
        }
    };
    let names = ["bos_token", "eos_token", "pad_token", "unk_token"].into_iter();
    names.filter_map(|name| Some((name.into(), text_of(name)?))).collect()
}

fn default_template(settings: &Map<String, Value>) -> Option<String> {
    let mut template = settings.get("chat_template")?;
    if let Some(several) = template.as_array() {
        template = &several.iter().find(|one| one["name"] == "default")?["template"];
    }
    template.as_str().map(Into::into)
}
