//! Characters as tokens.

use crate::error::{Error, Result};

/// The distinct characters of a text, numbered in their order in Unicode.
///
/// To keep one, save its [`characters`](Self::characters) as text: their vocabulary is the same.
///
/// ```
/// let vocabulary = gpu_train::formats::Vocabulary::of("a cab");
/// assert_eq!(vocabulary.encode("ba a")?, [2, 1, 0, 1]);
/// assert_eq!(vocabulary.decode(&[3, 1, 2])?, "cab");
/// # Ok::<(), gpu_train::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Vocabulary(Vec<char>);

impl Vocabulary {
    /// The vocabulary of `text`.
    pub fn of(text: &str) -> Self {
        let mut seen = vec![false; char::MAX as usize + 1];
        text.chars().for_each(|c| seen[c as usize] = true);
        Self((char::MIN..=char::MAX).filter(|&c| seen[c as usize]).collect())
    }

    /// The character of each token.
    pub fn characters(&self) -> &[char] {
        &self.0
    }

    /// The token of each character of `text`. A character that has none is an error.
    pub fn encode(&self, text: &str) -> Result<Vec<i32>> {
        // A table, since a search for each character would double the time to read a large text.
        let mut token_of = vec![None; self.0.last().map_or(0, |&last| last as usize + 1)];
        self.0.iter().zip(0..).for_each(|(&c, token)| token_of[c as usize] = Some(token));
        let mut tokens = Vec::with_capacity(text.chars().count());
        for c in text.chars() {
            let unknown = || Error::Usage(format!("{c:?} is not in the vocabulary"));
            tokens.push(token_of.get(c as usize).copied().flatten().ok_or_else(unknown)?);
        }
        Ok(tokens)
    }

    /// The text that `tokens` stand for. A token out of range is an error.
    pub fn decode(&self, tokens: &[i32]) -> Result<String> {
        let character = |&token: &i32| {
            let found = usize::try_from(token).ok().and_then(|at| self.0.get(at));
            found.ok_or_else(|| {
                Error::Usage(format!("token {token} is not in a vocabulary of {}", self.0.len()))
            })
        };
        tokens.iter().map(character).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tokens_number_the_characters_in_order() {
        let vocabulary = Vocabulary::of("b😀ab");
        assert_eq!(vocabulary.characters(), ['a', 'b', '😀']);
        assert_eq!(vocabulary.encode("b😀ab").unwrap(), [1, 2, 0, 1]);
        assert_eq!(vocabulary.decode(&[1, 2, 0, 1]).unwrap(), "b😀ab");
        assert_eq!(Vocabulary::of(&String::from_iter(vocabulary.characters())), vocabulary);
    }

    #[test]
    fn what_is_not_in_it_is_named() {
        let vocabulary = Vocabulary::of("ab");
        let unknown = vocabulary.encode("a\nb").unwrap_err();
        assert_eq!(unknown.to_string(), r"'\n' is not in the vocabulary");
        for token in [-1, 2] {
            let message = vocabulary.decode(&[0, token]).unwrap_err().to_string();
            assert_eq!(message, format!("token {token} is not in a vocabulary of 2"));
        }
    }
}
