//! Lines of JSON, mutated. The command's tests cover tokenizers and corpora as they are used.

use super::*;
use crate::formats::language::words_of_line;

#[test]
fn fuzzed_json_lines_give_words_or_a_reason() {
    let tokenizer =
        Tokenizer::read(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/training/fixtures/tokenizer"))
            .unwrap();
    let chat = r#"{"messages":[{"role":"user","content":"é"},{"role":"assistant","content":"b"}]}"#;
    let seeds = [r#"{"text":"a b\u00e9"}"#, r#"{"prompt":"a","completion":"é b"}"#, chat];
    fuzz(&seeds.map(Vec::from), |bytes| {
        words_of_line(&String::from_utf8_lossy(bytes), &tokenizer).map(drop)
    });
}
