//! Making sure that nobody has altered the target's columns since they were described.

use super::table::DEFINITION;
use super::{Binding, BoundStatement, Input, TextArray};

/// One statement for any number of tables. It comes after the writes, whose locks keep the columns
/// from changing.
#[derive(Default)]
pub struct TypeCheck {
    /// For each column: its table's OID, its number and its definition.
    arrays: [TextArray; 3],
    count: u64,
}

impl TypeCheck {
    pub fn add(&mut self, binding: &Binding) {
        let table = binding.target.oid.to_string();
        for column in binding.target_columns() {
            let values = [&table, &column.number.to_string(), &column.definition];
            for (array, value) in self.arrays.iter_mut().zip(values) {
                array.push(Some(value.as_bytes()));
            }
            self.count += 1;
        }
    }

    /// Returns `None` if there are no columns.
    pub fn finish(self) -> Option<BoundStatement> {
        (self.count > 0).then(|| BoundStatement {
            sql: format!(
                "SELECT FROM unnest($1::text[], $2::text[], $3::text[]) v (relation, number, definition) \
                WHERE definition = (SELECT {DEFINITION} FROM pg_attribute a \
                WHERE attrelid = relation::oid AND attnum = number::smallint)"
            ),
            input: Input::Arrays(self.arrays.into()),
            expected_rows: Some(self.count),
        })
    }
}
