//! Boolean queries, which are stored as operator, right operand, left operand. Read backwards, an
//! operator finds its operands already printed, so there is no recursion however deep they nest.

use super::{Malformed, Result, write};

const UNBALANCED: Malformed = Malformed("a query's operators do not match its operands");

/// The precedence of an expression's outermost operator.
pub type Priority = u8;

/// The expressions that are printed, one after another, and wait for their operators.
#[derive(Default)]
pub struct Infix(Vec<Expression>);

struct Expression {
    start: usize,
    priority: Priority,
}

impl Infix {
    /// Notes that an operand is printed next.
    pub fn begin_operand(&mut self, out: &[u8]) -> Result {
        self.0.push(Expression {
            start: out.len(),
            priority: Priority::MAX,
        });
        write::check_length(out.len() - self.0[0].start)
    }

    /// Negates the last expression, in parentheses if its priority is below `least`.
    pub fn not(&mut self, priority: Priority, least: Priority, out: &mut Vec<u8>) -> Result {
        let operand = self.0.last_mut().ok_or(UNBALANCED)?;
        operand.parenthesize_below(out.len(), least, out);
        out.insert(operand.start, b'!');
        operand.priority = priority;
        Ok(())
    }

    /// Joins the last two expressions. `least` is as for [`Self::not`], for the left and the right.
    pub fn join(
        &mut self,
        symbol: &[u8],
        priority: Priority,
        least: [Priority; 2],
        out: &mut Vec<u8>,
    ) -> Result {
        let right = self.0.pop().ok_or(UNBALANCED)?;
        let left = self.0.last_mut().ok_or(UNBALANCED)?;
        right.parenthesize_below(out.len(), least[1], out);
        insert(symbol, right.start, out);
        left.parenthesize_below(right.start, least[0], out);
        left.priority = priority;
        Ok(())
    }

    pub fn finish(self) -> Result {
        (self.0.len() <= 1).then_some(()).ok_or(UNBALANCED)
    }
}

impl Expression {
    fn parenthesize_below(&self, end: usize, least: Priority, out: &mut Vec<u8>) {
        if self.priority < least {
            insert(b" )", end, out);
            insert(b"( ", self.start, out);
        }
    }
}

fn insert(text: &[u8], at: usize, out: &mut Vec<u8>) {
    out.splice(at..at, text.iter().copied());
}
