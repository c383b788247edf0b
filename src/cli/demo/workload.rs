//! A day in a county court's records.

/// What the database holds before anyone streams it.
pub const SCHEMA: &str = "
CREATE TYPE stage AS ENUM ('filed', 'heard', 'closed');
CREATE TABLE cases (number text PRIMARY KEY, court text, stage stage DEFAULT 'filed');
CREATE TABLE docket (id serial PRIMARY KEY, number text REFERENCES cases, entry text);";

/// One transaction, and what it shows.
pub struct Step {
    pub title: &'static str,
    pub sql: &'static str,
}

pub const STEPS: [Step; 5] = [
    Step {
        title: "Two cases are filed",
        sql: "INSERT INTO cases VALUES ('2031-CV-0417', 'civil'), ('2031-PR-0052', 'probate');
INSERT INTO docket (number, entry) VALUES ('2031-CV-0417', 'Complaint');",
    },
    Step {
        title: "The schema changes in the middle of a transaction",
        sql: "UPDATE cases SET stage = 'heard' WHERE court = 'civil';
ALTER TABLE docket RENAME entry TO document;
ALTER TABLE docket ADD fee numeric(8, 2);
INSERT INTO docket (number, document, fee) VALUES ('2031-CV-0417', 'Answer', 94.50);",
    },
    Step {
        title: "A mistake is rolled back to a savepoint",
        sql: "SAVEPOINT careful;
DELETE FROM docket;
ROLLBACK TO careful;
UPDATE cases SET stage = 'closed' WHERE court = 'probate';",
    },
    Step {
        title: "A table is created and filled at once",
        sql: "CREATE TABLE closed_cases AS SELECT number FROM cases WHERE stage = 'closed';",
    },
    Step {
        title: "The exhibits are entered",
        sql: "INSERT INTO docket (number, document)
SELECT '2031-CV-0417', 'Exhibit ' || n FROM generate_series(1, 10000) n;",
    },
];

/// Sums up the tables, to compare the standby with the primary.
pub const SUMMARY: &str = "
SELECT count(*) || ' docket entries, md5 ' || md5(string_agg((d, c)::text, '' ORDER BY id))
FROM docket d JOIN cases c USING (number)";
