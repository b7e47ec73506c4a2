//! A model's chat template, rendered as transformers renders it.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::ops::Range;

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Environment, ErrorKind, Value, context};
use serde::Serialize;
use serde_json::Serializer;
use serde_json::ser::{Formatter, PrettyFormatter};

use crate::formats::{Parsed, quoted, refuse};

const NAME: &str = "chat template";
/// Finding each answer takes a rendering of all that came before it.
const MAX_MESSAGES: usize = 1000;

pub struct Template {
    environment: Environment<'static>,
    /// The tokenizer's added tokens, one of which ends each message.
    marks: Vec<String>,
}

impl Template {
    /// `tokens` are the texts of `eos_token` and its like.
    pub fn new(source: &str, tokens: BTreeMap<String, String>, marks: Vec<String>) -> Parsed<Self> {
        let mut environment = Environment::new();
        environment.set_trim_blocks(true);
        environment.set_lstrip_blocks(true);
        environment
            .set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_filter("tojson", to_json);
        environment.add_function("raise_exception", |reason: String| Err::<(), _>(fault(reason)));
        tokens.into_iter().for_each(|(name, text)| environment.add_global(name, text));
        // transformers has a tag of its own to mark answers, which changes no text.
        let mut source = source.to_owned();
        for start in ["{% ", "{%- "] {
            for (own, plain) in [("generation ", "if true "), ("endgeneration ", "endif ")] {
                source = source.replace(&format!("{start}{own}"), &format!("{start}{plain}"));
            }
        }
        environment.add_template_owned(NAME, source).map_err(failed)?;
        Ok(Self { environment, marks })
    }

    /// With `opens_answer`, it ends where the assistant is to go on.
    pub fn render(
        &self,
        messages: &[Value],
        tools: Option<&[Value]>,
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
        tools: Option<&[Value]>,
        first: usize,
    ) -> Parsed<(String, Vec<Range<usize>>)> {
        if messages.len() > MAX_MESSAGES {
            refuse!("it has {} messages, and the limit is {MAX_MESSAGES}", messages.len());
        }
        let messages =
            messages.iter().enumerate().map(|(index, message)| checked(message, index + 1));
        let messages = &messages.collect::<Parsed<Vec<_>>>()?;
        let (text, mut answers) = (self.render(messages, tools, false)?, Vec::new());
        self.check_nothing_is_dropped(messages, tools, &text)?;
        // OpenAI's files give a weight of 0 to an answer that is not to be learnt.
        let is_taught = |it: &Value| {
            field(it, "role").as_str() == Some("assistant") && field(it, "weight") != Value::from(0)
        };
        for index in (first.max(1)..messages.len()).filter(|&index| is_taught(&messages[index])) {
            let before = self.render(&messages[..index], tools, true)?;
            let start = before.bytes().zip(text.bytes()).take_while(|(a, b)| a == b).count();
            let start = text.floor_char_boundary(start);
            let through = self.render(&messages[..=index], tools, false)?;
            // Qwen3 writes the last answer otherwise than the earlier ones.
            let mark = self.marks.iter().find(|mark| through.trim_end().ends_with(*mark));
            let end = match mark.and_then(|mark| Some(text[start..].find(mark)? + mark.len())) {
                _ if text.starts_with(&through) => through.len(),
                Some(length) => start + length,
                None => refuse!("the chat template does not show where message {} ends", index + 1),
            };
            answers.push(start..end);
        }
        if answers.is_empty() {
            refuse!("it has no answer to learn: no later message has the role \"assistant\"");
        }
        Ok((text, answers))
    }

    /// Templates pass over what they do not know, which would teach an answer with no question, or an empty one.
    fn check_nothing_is_dropped(
        &self,
        messages: &[Value],
        tools: Option<&[Value]>,
        text: &str,
    ) -> Parsed<()> {
        for (index, message) in messages.iter().enumerate() {
            let is_same_with = |other: Option<Value>| {
                let changed =
                    [&messages[..index], other.as_slice(), &messages[index + 1..]].concat();
                self.render(&changed, tools, false).is_ok_and(|changed| changed == text)
            };
            let (role, number) = (field(message, "role").to_string(), index + 1);
            if !["system", "user", "assistant"].contains(&&*role) && is_same_with(None) {
                refuse!(
                    "the model's chat template leaves out message {number}, whose role is {}",
                    quoted(&role)
                );
            }
            if field(message, "tool_calls").is_true()
                && is_same_with(Some(context! { tool_calls => (), ..message.clone() }))
            {
                refuse!(
                    "the model's chat template leaves out the `tool_calls` of message {number}"
                );
            }
        }
        Ok(())
    }
}

fn field(object: &Value, name: &str) -> Value {
    object.get_attr(name).unwrap_or_default()
}

/// The message, with its content joined if that is a list of texts.
fn checked(message: &Value, number: usize) -> Parsed<Value> {
    let [role, content, calls] = ["role", "content", "tool_calls"].map(|name| field(message, name));
    let parts = content.try_iter().ok().filter(|_| content.kind() == ValueKind::Seq);
    let joined = parts.and_then(|parts| {
        parts
            .map(|part| field(&part, "text").as_str().map(String::from))
            .collect::<Option<String>>()
    });
    match (role.as_str(), joined) {
        (Some(_), Some(content)) => Ok(context! { content, ..message.clone() }),
        (Some(_), _) if content.as_str().is_some() || calls.is_true() => Ok(message.clone()),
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
