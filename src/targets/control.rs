//! How `waltee target` reaches the targets of a running source.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::{Status, Targets};
use crate::store::{Socket, SourceDir};

const SOCKET: &str = "targets.sock";

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    Show,
    Order { target: String, order: Order },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Order {
    Retry,
    Skip,
    /// One table, as `schema.name`, or all.
    Recopy(Option<String>),
}

impl Request {
    /// Gives the source's targets as they stand afterwards, or `None` if it is not running.
    pub async fn send(&self, dir: &SourceDir) -> Result<Option<Vec<Status>>> {
        Socket::new(dir.path(), SOCKET).ask(self).await
    }
}

impl Targets {
    /// Answers requests for ever.
    pub async fn answer_operators(self) {
        let answer = |request| async {
            if let Request::Order { target, order } = request {
                self.order(&target, order).await?;
            }
            Ok(self.list())
        };
        let socket = Socket::new(self.source.dir.path(), SOCKET);
        socket.serve(answer).await;
    }
}
