//! The values in a call that is not JSON. They may be written as in JSON, as in Python, or with
//! Gemma's bare keys and its token for a quote.

use serde_json::{Deserializer, Map, Value};

pub(super) const GEMMA_QUOTE: &str = "<|\"|>";
const MAX_DEPTH: usize = 64;

/// `None` unless all of `text` is one value.
pub(super) fn whole(text: &str) -> Option<Value> {
    let mut literals = Literals::new(text);
    let value = literals.value()?;
    literals.rest.trim().is_empty().then_some(value)
}

pub(super) struct Literals<'a> {
    pub(super) rest: &'a str,
    depth: usize,
}

impl<'a> Literals<'a> {
    pub(super) fn new(text: &'a str) -> Self {
        Self { rest: text, depth: 0 }
    }

    fn skip(&mut self, token: &str) -> bool {
        let after = self.rest.trim_start().strip_prefix(token);
        self.rest = after.unwrap_or(self.rest);
        after.is_some()
    }

    fn take(&mut self, bytes: usize) -> Option<&'a str> {
        let (taken, rest) = self.rest.split_at_checked(bytes)?;
        self.rest = rest;
        Some(taken)
    }

    /// Calls `item` for each item of a list with commas, and passes its `end`.
    fn until(&mut self, end: &str, mut item: impl FnMut(&mut Self) -> Option<()>) -> Option<()> {
        self.depth += 1;
        if self.depth > MAX_DEPTH {
            return None;
        }
        while !self.skip(end) {
            item(self)?;
            if !self.skip(",") && !self.rest.trim_start().starts_with(end) {
                return None;
            }
        }
        self.depth -= 1;
        Some(())
    }

    /// An object whose opening bracket has been passed.
    pub(super) fn entries(&mut self, separator: &str, end: &str) -> Option<Value> {
        let mut entries = Map::new();
        self.until(end, |this| {
            let key = this.key(separator)?;
            this.skip(separator).then_some(())?;
            entries.insert(key, this.value()?);
            Some(())
        })?;
        Some(entries.into())
    }

    fn list(&mut self, end: &str) -> Option<Value> {
        let mut items = Vec::new();
        self.until(end, |this| this.value().map(|item| items.push(item)))?;
        Some(items.into())
    }

    fn key(&mut self, separator: &str) -> Option<String> {
        if self.is_at_string() {
            return self.string();
        }
        let length = self.rest.find(|c| separator.contains(c) || ",(){}[]".contains(c))?;
        Some(self.take(length)?.trim().to_owned()).filter(|key| !key.is_empty())
    }

    fn value(&mut self) -> Option<Value> {
        if self.is_at_string() {
            self.string().map(Value::String)
        } else if self.skip("{") {
            self.entries(":", "}")
        } else if self.skip("[") {
            self.list("]")
        } else if self.skip("(") {
            self.list(")")
        } else {
            self.word()
        }
    }

    fn word(&mut self) -> Option<Value> {
        self.rest = self.rest.trim_start();
        let is_part = |byte: &u8| byte.is_ascii_alphanumeric() || b"+-.".contains(byte);
        match self.take(self.rest.bytes().take_while(is_part).count())? {
            "None" => Some(Value::Null),
            "True" => Some(true.into()),
            "False" => Some(false.into()),
            word => serde_json::from_str(word).ok(),
        }
    }

    fn is_at_string(&self) -> bool {
        let rest = self.rest.trim_start();
        rest.starts_with(['"', '\'']) || rest.starts_with(GEMMA_QUOTE)
    }

    fn string(&mut self) -> Option<String> {
        if self.skip(GEMMA_QUOTE) {
            let (text, rest) = self.rest.split_once(GEMMA_QUOTE)?;
            self.rest = rest;
            return Some(text.into());
        }
        if let Some(quote) = ["\"\"\"", "'''", "'"].into_iter().find(|quote| self.skip(quote)) {
            return self.python_string(quote);
        }
        let mut strings = Deserializer::from_str(self.rest).into_iter::<String>();
        if let Some(Ok(text)) = strings.next() {
            self.rest = &self.rest[strings.byte_offset()..];
            return Some(text);
        }
        self.skip("\"");
        self.python_string("\"")
    }

    fn python_string(&mut self, quote: &str) -> Option<String> {
        let mut text = String::new();
        while !self.rest.starts_with(quote) {
            match self.character()? {
                '\\' => self.escaped(&mut text)?,
                plain => text.push(plain),
            }
        }
        self.take(quote.len())?;
        Some(text)
    }

    fn character(&mut self) -> Option<char> {
        let next = self.rest.chars().next()?;
        self.take(next.len_utf8())?;
        Some(next)
    }

    /// Adds what follows a backslash to `text`.
    fn escaped(&mut self, text: &mut String) -> Option<()> {
        match self.character()? {
            'n' => text.push('\n'),
            'r' => text.push('\r'),
            't' => text.push('\t'),
            'x' => text.push(self.code_point(2)?),
            'u' => text.push(self.code_point(4)?),
            'U' => text.push(self.code_point(8)?),
            itself @ ('\\' | '\'' | '"') => text.push(itself),
            other => text.extend(['\\', other]),
        }
        Some(())
    }

    fn code_point(&mut self, digits: usize) -> Option<char> {
        char::from_u32(u32::from_str_radix(self.take(digits)?, 16).ok()?)
    }
}
