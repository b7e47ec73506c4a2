//! A model's chat template, rendered as transformers renders it.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::ops::Range;

use minijinja::value::Kwargs;
use minijinja::{Environment, ErrorKind, Value, context};
use serde::Serialize;
use serde_json::Serializer;
use serde_json::ser::{Formatter, PrettyFormatter};

use crate::formats::{Parsed, refuse};

const NAME: &str = "chat template";
/// Finding each answer takes a rendering of all that came before it.
const MAX_MESSAGES: usize = 1000;

pub struct Template {
    environment: Environment<'static>,
    end_of_text: String,
}

impl Template {
    /// `tokens` are the texts of `eos_token` and its like.
    pub fn new(source: &str, tokens: BTreeMap<String, String>) -> Parsed<Self> {
        let mut environment = Environment::new();
        environment.set_trim_blocks(true);
        environment.set_lstrip_blocks(true);
        environment
            .set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_filter("tojson", to_json);
        environment.add_function("raise_exception", |reason: String| Err::<(), _>(fault(reason)));
        let end_of_text = tokens.get("eos_token").cloned().unwrap_or_default();
        tokens.into_iter().for_each(|(name, text)| environment.add_global(name, text));
        // transformers has a tag of its own to mark answers, which changes no text.
        let mut source = source.to_owned();
        for start in ["{% ", "{%- "] {
            for (own, plain) in [("generation ", "if true "), ("endgeneration ", "endif ")] {
                source = source.replace(&format!("{start}{own}"), &format!("{start}{plain}"));
            }
        }
        environment.add_template_owned(NAME, source).map_err(failed)?;
        Ok(Self { environment, end_of_text })
    }

    /// With `opens_answer`, it ends where the assistant is to go on.
    pub fn render(
        &self,
        messages: &[Value],
        tools: Option<&Value>,
        opens_answer: bool,
    ) -> Parsed<String> {
        let template = self.environment.get_template(NAME).map_err(failed)?;
        template
            .render(context! { messages, tools, add_generation_prompt => opens_answer })
            .map_err(failed)
    }

    /// The text of a chat, and where in it the assistant's messages lie, from number `first` on.
    pub fn with_answers(
        &self,
        messages: &[Value],
        tools: Option<&Value>,
        first: usize,
    ) -> Parsed<(String, Vec<Range<usize>>)> {
        if messages.len() > MAX_MESSAGES {
            refuse!("it has {} messages, and the limit is {MAX_MESSAGES}", messages.len());
        }
        let roles = messages.iter().enumerate().map(|(index, message)| role(message, index + 1));
        let roles = roles.collect::<Parsed<Vec<_>>>()?;
        let (text, mut answers) = (self.render(messages, tools, false)?, Vec::new());
        for index in (first.max(1)..messages.len()).filter(|&index| roles[index] == "assistant") {
            let before = self.render(&messages[..index], tools, true)?;
            let start = before.bytes().zip(text.bytes()).take_while(|(a, b)| a == b).count();
            let start = text.floor_char_boundary(start);
            let through = self.render(&messages[..=index], tools, false)?;
            // Qwen3 writes the last answer otherwise than the earlier ones.
            let end = match text[start..].find(&self.end_of_text) {
                _ if text.starts_with(&through) => through.len(),
                Some(length) => start + length + self.end_of_text.len(),
                None => refuse!("the chat template does not show where message {} ends", index + 1),
            };
            answers.push(start..end);
        }
        if answers.is_empty() {
            refuse!("it has no answer to learn: no later message has the role \"assistant\"");
        }
        Ok((text, answers))
    }
}

fn role(message: &Value, number: usize) -> Parsed<String> {
    let [role, content, calls] =
        ["role", "content", "tool_calls"].map(|name| message.get_attr(name).unwrap_or_default());
    match role.as_str() {
        Some(role) if content.as_str().is_some() || calls.is_true() => Ok(role.into()),
        _ => refuse!("message {number} needs a `role` and a `content`, each a string"),
    }
}

fn failed(error: minijinja::Error) -> String {
    format!("the model's chat template failed: {}", error.to_string().escape_debug())
}

fn fault(reason: impl ToString) -> minijinja::Error {
    minijinja::Error::new(ErrorKind::InvalidOperation, reason.to_string())
}

/// Python's `json.dumps`, whose spaces are part of what a model has learned.
fn to_json(value: Value, options: Kwargs) -> Result<String, minijinja::Error> {
    let mut json = Vec::new();
    match options.get::<Option<u8>>("indent")?.map(|width| vec![b' '; width.into()]) {
        Some(indent) => value.serialize(&mut Serializer::with_formatter(
            &mut json,
            PrettyFormatter::with_indent(&indent),
        )),
        None => value.serialize(&mut Serializer::with_formatter(&mut json, Spaced)),
    }
    .map_err(fault)?;
    String::from_utf8(json).map_err(fault)
}

struct Spaced;

impl Formatter for Spaced {
    fn begin_array_value<W: Write + ?Sized>(&mut self, to: &mut W, first: bool) -> io::Result<()> {
        to.write_all(if first { b"" } else { b", " })
    }

    fn begin_object_key<W: Write + ?Sized>(&mut self, to: &mut W, first: bool) -> io::Result<()> {
        self.begin_array_value(to, first)
    }

    fn begin_object_value<W: Write + ?Sized>(&mut self, to: &mut W) -> io::Result<()> {
        to.write_all(b": ")
    }
}
