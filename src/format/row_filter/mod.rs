//! The row filters of publications.
//!
//! A filter is compiled from the tree that PostgreSQL stores, and evaluated on the text of the
//! values, constants included. Whatever could give another answer than PostgreSQL's is refused.

mod compile;
mod expr;
mod like;
mod order;
mod tree;

pub use compile::Compiler;
pub use expr::{Expr, Refusal};
