//! What all settings' texts have in common: stray characters, words for on and off, and how one is refused.

use std::ffi::{OsStr, OsString};

use crate::error::{Error, ErrorKind};

pub(super) const ON: &[&str] = &["1", "on", "true", "yes", "y", "enable", "enabled"];
pub(super) const OFF: &[&str] = &["0", "off", "false", "no", "n", "disable", "disabled", "none"];
pub(super) const UNLIMITED: &[&str] = &["unlimited", "inf", "infinity"];

const QUOTES: [(char, char); 4] = [('"', '"'), ('\'', '\''), ('“', '”'), ('‘', '’')];
/// A zero-width space and a byte order mark, which come along with pasted text.
const INVISIBLE: [char; 2] = ['\u{200b}', '\u{feff}'];

pub(super) fn refusal(why: impl Into<String>) -> Error {
    ErrorKind::InvalidArgument.because(why)
}

pub(super) fn is_among(words: &[&str], text: &str) -> bool {
    words.iter().any(|word| word.eq_ignore_ascii_case(text))
}

/// Whether the text says on or off, if it says either.
pub fn switch(text: &OsStr) -> Option<bool> {
    let text = text.to_str()?;
    is_among(ON, text).then_some(true).or(is_among(OFF, text).then_some(false))
}

/// Without the space and the quotes around it. Env files and `set` on Windows keep both.
pub(super) fn tidy(typed: &OsStr) -> &OsStr {
    let is_blank = |c: char| c.is_whitespace() || INVISIBLE.contains(&c);
    let Some(text) = typed.to_str().map(|text| text.trim_matches(is_blank)) else { return typed };
    let unquoted = QUOTES.iter().find_map(|(open, close)| text.strip_prefix(*open)?.strip_suffix(*close));
    unquoted.unwrap_or(text).trim_matches(is_blank).as_ref()
}

/// Replaces the words that are the whole value, or the whole value of an entry in a list.
pub(super) fn replace_words(text: &OsStr, words: &[(&[&str], &str)]) -> OsString {
    let replace = |entry: &str| {
        let (key, value) = entry.split_at(entry.rfind('=').map_or(0, |equals| equals + 1));
        let meaning = words.iter().find(|(synonyms, _)| is_among(synonyms, value.trim()));
        format!("{key}{}", meaning.map_or(value, |(_, meaning)| meaning))
    };
    text.to_str().map_or(text.into(), |text| text.split(',').map(replace).collect::<Vec<_>>().join(",").into())
}
