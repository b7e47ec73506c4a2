//! Tokenising text files and JSON Lines as a stream, on every core.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::ops::Range;
use std::path::{Path, PathBuf};

use encoding_rs::{Encoding, UTF_8};
use encoding_rs_io::DecodeReaderBytesBuilder;
use gpu_tensor::ByteSize;
use minijinja::Value;
use rayon::prelude::*;
use serde::Deserialize;

use super::{Tokenizer, Word};
use crate::error::{Error, Result};
use crate::formats::{Parsed, files, refuse, signature};

pub const TEXT: &[&str] = &["txt", "text", "md", "rst"];
pub const JSON_LINES: &[&str] = &["jsonl", "ndjson", "json"];
/// Tokenising takes some hundred times a text's size, so a long one goes in pieces of up to this.
const PIECE: usize = 64 << 10;
/// About how much is read before the cores share it out.
const ROUND: usize = 4 << 20;
const MAX_LINE: ByteSize = ByteSize(64 << 20);
/// A sample with a prompt cannot go in pieces.
const MAX_SAMPLE: ByteSize = ByteSize(1 << 20);

enum Part {
    /// Of a text file.
    Piece {
        is_first: bool,
        is_last: bool,
    },
    JsonLine,
}

struct Unread<'a> {
    path: &'a Path,
    line: usize,
    part: Part,
    text: String,
}

struct Stream<'a, W> {
    tokenizer: &'a Tokenizer,
    waiting: Vec<Unread<'a>>,
    waiting_bytes: usize,
    has_chats: bool,
    /// What shows that a file is not text. A decoder puts U+FFFD for what is damaged.
    faults: &'static [char],
    write: W,
}

/// Gives `write` the words of all `paths`, in order, and returns whether any were chats.
pub fn tokenise(
    paths: &[PathBuf],
    encoding: Option<&'static Encoding>,
    tokenizer: &Tokenizer,
    write: impl FnMut(&[Word]) -> Result<()>,
) -> Result<bool> {
    let encoding = encoding.filter(|&named| named != UTF_8);
    let faults: &[char] = if encoding.is_some() { &['\0', '\u{fffd}'] } else { &['\0'] };
    let mut stream = Stream {
        tokenizer,
        waiting: Vec::new(),
        waiting_bytes: 0,
        has_chats: false,
        faults,
        write,
    };
    for path in paths {
        let file = File::open(path).map_err(|error| Error::data(path, files::unreadable(error)))?;
        let mut decoder = DecodeReaderBytesBuilder::new();
        decoder.encoding(encoding).bom_override(true).strip_bom(true).utf8_passthru(true);
        let reader = BufReader::new(decoder.build(file));
        if is_json_lines(path) {
            stream.read_lines(path, reader)
        } else {
            stream.read_text(path, reader)
        }?;
    }
    stream.flush().map(|()| stream.has_chats)
}

pub fn is_json_lines(path: &Path) -> bool {
    files::has_extension(&files::lowercase_name(path), JSON_LINES)
}

impl<'a, W: FnMut(&[Word]) -> Result<()>> Stream<'a, W> {
    fn read_lines(&mut self, path: &'a Path, mut reader: impl BufRead) -> Result<()> {
        for line in 1.. {
            let mut bytes = Vec::new();
            match reader.by_ref().take(MAX_LINE.0 as u64 + 1).read_until(b'\n', &mut bytes) {
                Err(error) => return Err(unreadable(path, error)),
                Ok(0) => break,
                Ok(len) if len > MAX_LINE.0 => {
                    return Err(at_line(path, line, format!("it is over {MAX_LINE}, the limit")));
                }
                Ok(_) if bytes.trim_ascii().is_empty() => {}
                Ok(_) => self.push(path, line, Part::JsonLine, &bytes)?,
            }
        }
        Ok(())
    }

    fn read_text(&mut self, path: &'a Path, mut reader: impl Read) -> Result<()> {
        let (mut bytes, mut line, mut is_first) = (Vec::new(), 1, true);
        loop {
            let wanted = (2 * PIECE - bytes.len()) as u64;
            reader
                .by_ref()
                .take(wanted)
                .read_to_end(&mut bytes)
                .map_err(|it| unreadable(path, it))?;
            if bytes.is_empty() {
                return Ok(());
            }
            let piece = Vec::from_iter(bytes.drain(..first_piece(&bytes)));
            if let Some(reason) = is_first.then(|| why_not_plain_text(&piece)).flatten() {
                return Err(Error::data(path, reason));
            }
            self.push(path, line, Part::Piece { is_first, is_last: bytes.is_empty() }, &piece)?;
            (line, is_first) = (line + line_ends(&piece), false);
        }
    }

    fn push(&mut self, path: &'a Path, line: usize, part: Part, bytes: &[u8]) -> Result<()> {
        let valid = bytes.utf8_chunks().next().map_or("", |chunk| chunk.valid());
        let text = valid.split(self.faults).next().unwrap_or_default();
        if text.len() < bytes.len() {
            let reason = "it is not UTF-8, or the --encoding that was given: it is binary, packed or damaged";
            return self.flush().and(Err(at_line(
                path,
                line + line_ends(text.as_bytes()),
                reason.into(),
            )));
        }
        self.waiting.push(Unread {
            path,
            line,
            part,
            text: text.replace("\r\n", "\n").replace('\r', "\n"),
        });
        self.waiting_bytes += bytes.len() + size_of::<Unread<'_>>();
        if self.waiting_bytes < ROUND { Ok(()) } else { self.flush() }
    }

    fn flush(&mut self) -> Result<()> {
        let tokenizer = self.tokenizer;
        let tokenise = |Unread { path, line, part, text }| {
            let words = match part {
                Part::JsonLine => words_of_line(&text, tokenizer),
                Part::Piece { is_first, is_last } => {
                    words_of_piece(&text, is_first, is_last, tokenizer).map(|it| (it, false))
                }
            };
            words.map_err(|reason| at_line(path, line, reason))
        };
        self.waiting_bytes = 0;
        for result in self.waiting.par_drain(..).map(tokenise).collect::<Vec<_>>() {
            let (words, is_chat) = result?;
            self.has_chats |= is_chat;
            (self.write)(&words)?;
        }
        Ok(())
    }
}

/// For the start of a file that would otherwise be learnt as it is written.
fn why_not_plain_text(start: &[u8]) -> Option<String> {
    if start.starts_with(signature::LFS_POINTER) {
        return signature::identify(start).map(|kind| format!("it is {kind}"));
    }
    let first = start.split(|&byte| byte == b'\n').next().filter(|line| line.starts_with(b"{"))?;
    let Line { messages, prompt, text, .. } = serde_json::from_slice(first).ok()?;
    (messages.is_some() || prompt.is_some() || text.is_some())
        .then(|| "it is JSON Lines, so its name must end in .jsonl".into())
}

fn at_line(path: &Path, line: usize, reason: String) -> Error {
    Error::data(path, format!("line {line}: {reason}"))
}

fn unreadable(path: &Path, error: io::Error) -> Error {
    Error::data(path, files::unreadable(error))
}

fn line_ends(bytes: &[u8]) -> usize {
    bytes.iter().filter(|&&byte| byte == b'\n').count()
}

/// The length of the first piece of some UTF-8. If it can, it ends where a token must: between a word
/// and a space, or else before a Chinese or Japanese full stop.
fn first_piece(bytes: &[u8]) -> usize {
    if bytes.len() <= PIECE {
        return bytes.len();
    }
    let last = |is_end: &dyn Fn(usize) -> bool| (1..=PIECE).rev().find(|&at| is_end(at));
    let is_in_character = |at: usize| bytes[at] & 0xc0 == 0x80;
    last(&|at| bytes[at] == b' ' && bytes[at - 1].is_ascii_graphic())
        .or_else(|| last(&|at| bytes[at] == b' ' && is_in_character(at - 1)))
        .or_else(|| last(&|at| bytes[at..].starts_with("。".as_bytes())))
        .or_else(|| last(&|at| !is_in_character(at) && bytes[at - 1] != b'\r'))
        .unwrap_or(PIECE)
}

fn words_of_piece(
    text: &str,
    is_first: bool,
    is_last: bool,
    tokenizer: &Tokenizer,
) -> Parsed<Vec<Word>> {
    // Some tokenizers put a space before the start of a text, which a later piece is not.
    let lead = if !is_first && text.starts_with([' ', '。']) { "a" } else { "" };
    let (led, lead) = (tokenizer.bare(&[lead, text].concat())?, tokenizer.bare(lead)?);
    let own = led.get_ids().iter().skip(lead.len());
    let start = tokenizer.start.iter().filter(|_| is_first);
    let end = is_last.then_some(&tokenizer.end);
    let words = start.chain(own).chain(end).map(|&token| Word(token)).collect();
    Ok(if is_first { as_document(words) } else { words })
}

fn as_document(mut words: Vec<Word>) -> Vec<Word> {
    words.first_mut().into_iter().for_each(|first| first.0 |= Word::STARTS_DOCUMENT);
    words
}

#[derive(Deserialize)]
struct Line {
    messages: Option<Vec<Value>>,
    tools: Option<Vec<Value>>,
    prompt: Option<Turns>,
    completion: Option<Turns>,
    text: Option<String>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a `prompt` or `completion` must be a string or a list of messages")]
enum Turns {
    Text(String),
    Messages(Vec<Value>),
}

/// With whether it is a chat.
pub fn words_of_line(json: &str, tokenizer: &Tokenizer) -> Parsed<(Vec<Word>, bool)> {
    // Files that were joined keep their byte order marks.
    let json = json.trim_start_matches('\u{feff}');
    if !json.trim_start().starts_with('{') || json.trim() == "{" {
        let other =
            signature::identify(json.as_bytes()).map(|kind| format!("It looks like {kind}"));
        refuse!(
            "it is not a JSON object. {}",
            other.as_deref().unwrap_or("JSON Lines has a whole one on each line")
        );
    }
    let line: Line = serde_json::from_str(json.trim_end())
        .map_err(|error| error.to_string().replace("at line 1 column", "at column"))?;
    let chat = |messages: &[Value], first| {
        let (text, answers) =
            tokenizer.template.as_ref()?.with_answers(messages, line.tools.as_deref(), first)?;
        Ok((as_document(words_of_sample(&text, &answers, tokenizer)?), true))
    };
    match (&line.messages, &line.prompt, &line.completion, &line.text) {
        (Some(messages), ..) => chat(messages, 0),
        (_, Some(Turns::Messages(prompt)), Some(Turns::Messages(rest)), _) => {
            chat(&[&prompt[..], rest].concat(), prompt.len())
        }
        (_, Some(Turns::Text(prompt)), Some(Turns::Text(completion)), _) => {
            let start = tokenizer.start.iter().map(|token| Word(token | Word::GIVEN));
            let (text, answer) = (prompt.clone() + completion, prompt.len()..usize::MAX);
            let own = words_of_sample(&text, &[answer], tokenizer)?;
            Ok((as_document(start.chain(own).chain([Word(tokenizer.end)]).collect()), false))
        }
        (.., Some(text)) => {
            let (mut words, mut rest) = (Vec::new(), &text[..]);
            while !rest.is_empty() {
                let (piece, later) =
                    rest.split_at(rest.floor_char_boundary(first_piece(rest.as_bytes())));
                words.extend(words_of_piece(
                    piece,
                    rest.len() == text.len(),
                    later.is_empty(),
                    tokenizer,
                )?);
                rest = later;
            }
            Ok((words, false))
        }
        _ => {
            refuse!("it needs `text`, or `messages`, or a `prompt` and a `completion` of one kind")
        }
    }
}

/// A token is taught if it ends within one of the `answers`.
fn words_of_sample(
    text: &str,
    answers: &[Range<usize>],
    tokenizer: &Tokenizer,
) -> Parsed<Vec<Word>> {
    if text.len() > MAX_SAMPLE.0 {
        refuse!("its text is over {MAX_SAMPLE}, the limit for one with a prompt");
    }
    let encoded = tokenizer.bare(text)?;
    let word = |(&token, &(_, end)): (&u32, &(usize, usize))| {
        let is_taught = answers.iter().any(|answer| answer.start < end && end <= answer.end);
        Word(if is_taught { token } else { token | Word::GIVEN })
    };
    Ok(encoded.get_ids().iter().zip(encoded.get_offsets()).map(word).collect())
}
