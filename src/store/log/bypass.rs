//! From the decoder straight to one reader, with no log between them.

use anyhow::{Context, Result, anyhow};

use super::parse::{Parser, Values};
use super::{Entry, Output};
use crate::store::entry::{self, Begin, Definition, tag};
use crate::store::{Spill, ValueReader, disk};
use crate::wal::Lsn;

/// Beyond this many definitions, all are forgotten between two transactions, as at the end of a log file.
const MAX_DEFINITIONS: usize = 4096;

const MALFORMED: &str = "the decoder wrote a malformed entry; this is a bug in waltee";

/// Whoever is given the entries that a cursor would hand out.
pub trait Recipient {
    fn receive(&mut self, entry: &Entry) -> Result<()>;
}

/// After the first error it drops all that it is given, so [`Bypass::check`] it now and then.
pub struct Bypass<'a, R> {
    recipient: &'a mut R,
    parser: Parser,
    values: Values,
    error: Option<anyhow::Error>,
}

impl<'a, R: Recipient> Bypass<'a, R> {
    /// `toast` is the decoder's TOAST store.
    pub fn new(recipient: &'a mut R, toast: Spill) -> Self {
        Self {
            recipient,
            parser: Parser::default(),
            values: ValueReader::new(toast).into(),
            error: None,
        }
    }

    /// Returns the recipient, or else the error that stopped it, after which it must not be used.
    pub fn check(&mut self) -> Result<&mut R> {
        self.error.take().map_or(Ok(self.recipient), Err)
    }

    #[inline]
    fn attempt(&mut self, step: impl FnOnce(&mut Parser, &mut Values, &mut R) -> Result<()>) {
        if self.error.is_none()
            && let Err(error) = step(&mut self.parser, &mut self.values, self.recipient)
        {
            self.error = Some(error);
        }
    }
}

impl<R: Recipient> Output for Bypass<'_, R> {
    fn define(&mut self, definition: &Definition) -> disk::Result<()> {
        if !self.parser.knows(definition.id) {
            self.attempt(|parser, _, _| parser.define(&definition.entry).context(MALFORMED));
        }
        Ok(())
    }

    fn begin(&mut self, begin: Begin) -> disk::Result<()> {
        self.attempt(|parser, _, recipient| {
            recipient.receive(&Entry::Begin(parser.begin(begin).context(MALFORMED)?))
        });
        Ok(())
    }

    fn append(&mut self, mut events: &[u8]) -> disk::Result<()> {
        self.attempt(|parser, values, recipient| {
            while !events.is_empty() {
                let entry;
                (entry, events) = entry::split(events).context(MALFORMED)?;
                if entry[0] == tag::MOVE {
                    parser.note_move(entry).context(MALFORMED)?;
                    continue;
                }
                if entry[0] == tag::UNDECODED {
                    continue;
                }
                let Some((transaction, event)) = parser.event(entry, values) else {
                    return Err(values.failure.take().map_or(anyhow!(MALFORMED), Into::into));
                };
                recipient.receive(&Entry::Event(transaction, event))?;
            }
            Ok(())
        });
        Ok(())
    }

    fn end(&mut self, _: Lsn) -> disk::Result<()> {
        self.attempt(|parser, _, recipient| {
            recipient.receive(&Entry::End(parser.transaction().context(MALFORMED)?))
        });
        if self.parser.definitions() > MAX_DEFINITIONS {
            self.parser = Parser::default();
        }
        Ok(())
    }
}
