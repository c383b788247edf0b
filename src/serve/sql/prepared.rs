//! A client's prepared statements, kept so that either server can be given the one that it lacks.

use std::collections::HashMap;
use std::sync::Arc;

use crate::wire::{Frame, SqlError, SqlState};

/// The server tells prepared statements and portals apart by this many bytes of their names.
const NAME_LENGTH: usize = 63;
/// The most bytes of prepared statements that a session may have under `writes = "primary"`.
const MAX_SIZE: usize = 16 << 20;
/// What one costs beside its text.
const OVERHEAD: usize = 256;

/// Returns a name as the server compares it. `name` may end in a zero byte.
pub fn key(name: &[u8]) -> Vec<u8> {
    let name = name.iter().take_while(|&&byte| byte != 0);
    name.take(NAME_LENGTH).copied().collect()
}

/// What a message or a statement does with a prepared statement, by its [`key`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Naming {
    /// It has the text, if it is a PREPARE and not a Parse.
    Defines(Vec<u8>, Option<Vec<u8>>),
    Uses(Vec<u8>),
    Closes(Vec<u8>),
    ClosesAll,
}

/// A message of the client's, with the prepared statement that its name stood for at the time.
#[derive(Clone)]
pub struct Request {
    pub message: Arc<Frame>,
    pub naming: Option<Naming>,
    pub before: Option<Arc<Frame>>,
    after: Option<Arc<Frame>>,
}

/// Prepared statements, each as the Parse or the Query that made it. Two are the same only if they
/// are one allocation.
#[derive(Default)]
pub struct Definitions {
    by_name: HashMap<Vec<u8>, Arc<Frame>>,
    size: usize,
}

impl Request {
    /// Returns the name that must stand for `before` when the message comes.
    pub fn name(&self) -> Option<&[u8]> {
        match self.naming.as_ref()? {
            // An unnamed statement just replaces the last.
            Naming::Defines(name, _) if name.is_empty() => None,
            Naming::Defines(name, _) | Naming::Uses(name) | Naming::Closes(name) => Some(name),
            Naming::ClosesAll => None,
        }
    }
}

impl Definitions {
    pub fn request(&self, message: Frame, naming: Option<Naming>) -> Result<Request, SqlError> {
        let mut request = Request {
            message: Arc::new(message),
            naming,
            before: None,
            after: None,
        };
        request.before = request.name().and_then(|it| self.by_name.get(it)).cloned();
        if let Some(Naming::Defines(_, text)) = &request.naming {
            let body = match text {
                Some(text) => [text, &[0][..]].concat(),
                None => request.message.body.to_vec(),
            };
            if self.size + body.len() > MAX_SIZE {
                let message = format!(
                    "a session may have {} MiB of prepared statements; close some",
                    MAX_SIZE >> 20
                );
                return Err(SqlError::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message));
            }
            let (tag, body) = (if text.is_some() { b'Q' } else { b'P' }, body.into());
            request.after = Some(Arc::new(Frame { tag, body }));
        }
        Ok(request)
    }

    /// Follows a request that has succeeded.
    pub fn apply(&mut self, request: &Request) {
        match &request.naming {
            Some(Naming::Defines(name, _) | Naming::Closes(name)) => {
                self.set(name, request.after.clone())
            }
            Some(Naming::ClosesAll) => *self = Self::default(),
            Some(Naming::Uses(_)) | None => {}
        }
    }

    /// Returns whether `name` stands for `definition`.
    pub fn has(&self, name: &[u8], definition: Option<&Arc<Frame>>) -> bool {
        self.by_name.get(name).map(Arc::as_ptr) == definition.map(Arc::as_ptr)
    }

    pub fn set(&mut self, name: &[u8], definition: Option<Arc<Frame>>) {
        let size = |it: &Arc<Frame>| it.body.len() + OVERHEAD;
        self.size -= self.by_name.remove(name).as_ref().map_or(0, size);
        if let Some(definition) = definition {
            self.size += size(&definition);
            self.by_name.insert(name.to_vec(), definition);
        }
    }

    /// Returns the names that no longer stand for the same in `current`.
    pub fn outdated(&self, current: &Self) -> Vec<Vec<u8>> {
        let all = self.by_name.iter();
        let outdated = all.filter(|(name, definition)| !current.has(name, Some(definition)));
        outdated.map(|(name, _)| name.clone()).collect()
    }
}
