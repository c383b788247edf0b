//! The text of a `pg_node_tree`: `{NAME :field value ...}`, with lists in parentheses.
//!
//! Fields are found by name, so those that differ between majors do no harm.

use std::str::FromStr;

/// Far deeper than a filter that a person writes, and far shallower than the stack.
const MAX_DEPTH: usize = 200;

#[derive(Debug, PartialEq)]
pub enum Tree<'a> {
    Word(&'a [u8]),
    List(Vec<Tree<'a>>),
    /// Its name, then each field's name and value.
    Node(Vec<Tree<'a>>),
}

impl<'a> Tree<'a> {
    pub fn parse(mut text: &'a [u8]) -> Option<Self> {
        let tree = Self::read(&mut text, 0)?;
        text.trim_ascii().is_empty().then_some(tree)
    }

    fn read(text: &mut &'a [u8], depth: usize) -> Option<Self> {
        *text = text.trim_ascii_start();
        let (close, make): (u8, fn(_) -> _) = match text.first()? {
            b'{' => (b'}', Self::Node),
            b'(' => (b')', Self::List),
            _ => {
                let mut length = 0;
                while let Some(byte) = text.get(length).filter(|byte| !b"(){} \t\n".contains(byte))
                {
                    length += if *byte == b'\\' { 2 } else { 1 };
                }
                let word = text.split_off(..length)?;
                return (!word.is_empty()).then_some(Self::Word(word));
            }
        };
        if depth == MAX_DEPTH {
            return None;
        }
        text.split_off_first();
        let mut items = Vec::new();
        loop {
            if let Some(rest) = text.trim_ascii_start().strip_prefix(&[close]) {
                *text = rest;
                return Some(make(items));
            }
            items.push(Self::read(text, depth + 1)?);
        }
    }

    /// Returns the name of a node.
    pub fn kind(&self) -> Option<&'a str> {
        match self {
            Self::Node(items) => items.first()?.word(),
            _ => None,
        }
    }

    pub fn field(&self, name: &str) -> Option<&Self> {
        self.after(name)?.first()
    }

    /// Returns a field that is a number or a boolean.
    pub fn scalar<T: FromStr>(&self, name: &str) -> Option<T> {
        self.field(name)?.word()?.parse().ok()
    }

    /// Returns a field that is a list. An empty one is written `<>`.
    pub fn list(&self, name: &str) -> Option<&[Self]> {
        match self.field(name)? {
            Self::List(items) => Some(items),
            other => (other.word()? == "<>").then_some(&[]),
        }
    }

    /// Returns a datum, which is written as its length and its bytes in brackets, perhaps signed.
    pub fn bytes(&self, name: &str) -> Option<Vec<u8>> {
        let words = self.after(name)?.iter().skip(2).map(Self::word);
        let byte = |word: Option<&str>| Some(word?.parse::<i16>().ok()? as u8);
        words.take_while(|it| *it != Some("]")).map(byte).collect()
    }

    pub fn word(&self) -> Option<&'a str> {
        match self {
            Self::Word(word) => str::from_utf8(word).ok(),
            _ => None,
        }
    }

    fn after(&self, name: &str) -> Option<&[Self]> {
        let Self::Node(items) = self else { return None };
        let named = |item: &Self| item.word().and_then(|word| word.strip_prefix(':')) == Some(name);
        items.get(items.iter().position(named)? + 1..)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fields_are_found_by_name() {
        let text = br"{A :name x\ \(y :args ({B :n -1} 2) :none <> :value 2 [ -128 7 ]}";
        let tree = Tree::parse(text).unwrap();
        assert_eq!(tree.kind(), Some("A"));
        assert_eq!(tree.list("args").unwrap()[0].scalar("n"), Some(-1));
        assert_eq!(tree.list("none"), Some(&[][..]));
        assert_eq!(tree.bytes("value").unwrap(), [128, 7]);
        assert_eq!(tree.field("n"), None);
    }

    #[test]
    fn broken_and_bottomless_trees_are_refused() {
        let deep = "(".repeat(100_000) + &")".repeat(100_000);
        for text in ["", "{A", "{A )", "{A} x", "{A \\", &deep] {
            assert_eq!(Tree::parse(text.as_bytes()), None);
        }
    }
}
