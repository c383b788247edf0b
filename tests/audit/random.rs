//! Random changes, DDL and kills, and what the source's rows were after each.

use super::*;

const SCHEMA: &str = "CREATE TABLE cases (id int PRIMARY KEY, fee int, brief text);
    CREATE TABLE filings (id int, court int, fee int, brief text, PRIMARY KEY (id, court)) PARTITION BY LIST (court);
    CREATE TABLE filings_0 PARTITION OF filings FOR VALUES IN (0);
    CREATE TABLE filings_1 (brief text, fee int, court int NOT NULL, id int NOT NULL);
    ALTER TABLE filings ATTACH PARTITION filings_1 FOR VALUES IN (1);
    CREATE TABLE calendar (id int PRIMARY KEY DEFERRABLE, fee int, brief text); ALTER TABLE calendar REPLICA IDENTITY FULL";
const IDS: u32 = 6;

/// A table under its present names.
struct Model {
    name: String,
    id: String,
    fee: String,
    added: Vec<String>,
    is_partitioned: bool,
}

impl Model {
    fn change(&self, rng: &mut fastrand::Rng) -> String {
        let Self { name, id, fee, .. } = self;
        let (one, other, value) = (rng.u32(..IDS), rng.u32(..IDS), rng.u32(..3));
        let update = |set: &str| format!("UPDATE {name} SET {set} WHERE {id} = {one}");
        match (rng.u32(..12), self.is_partitioned) {
            (0..4, true) => {
                format!("INSERT INTO {name} ({id}, court, brief) VALUES ({one}, {value}, {LONG})")
            }
            (0..4, false) => format!("INSERT INTO {name} ({id}, brief) VALUES ({one}, {LONG})"),
            (4, _) => format!("DELETE FROM {name} WHERE {id} = {one}"),
            (5, _) => update(&format!("{id} = {other}")),
            (6, _) => update(&format!("brief = {LONG}")),
            (7 | 8, true) => update(&format!("court = {value}")),
            (7, false) => format!("UPDATE {name} SET {id} = ({id} + {one}) % {IDS}"),
            (9, _) if !self.added.is_empty() => {
                update(&format!("{} = {LONG}", rng.choice(&self.added).unwrap()))
            }
            _ => update(&format!("{fee} = {value}")),
        }
    }

    /// Returns DDL that cannot fail. `fresh` is a name that nothing has had.
    fn alter(&mut self, fresh: String, rng: &mut fastrand::Rng) -> String {
        let name = self.name.clone();
        let rename = |old: &mut String| {
            format!(
                "ALTER TABLE {name} RENAME {} TO {fresh}",
                std::mem::replace(old, fresh.clone())
            )
        };
        match rng.u32(..8) {
            0 => format!(
                "ALTER TABLE {} RENAME TO {fresh}",
                std::mem::replace(&mut self.name, fresh.clone())
            ),
            1 => rename(&mut self.id),
            2 => rename(&mut self.fee),
            3 => format!("TRUNCATE {name}"),
            4 if !self.added.is_empty() => {
                format!("ALTER TABLE {name} DROP {}", self.added.remove(0))
            }
            5 => format!("ALTER TABLE {name} DROP brief, ADD brief text DEFAULT '{fresh}'"),
            kind => {
                self.added.push(fresh.clone());
                format!(
                    "ALTER TABLE {name} ADD {fresh} text {}",
                    if kind == 6 { "DEFAULT 'old'" } else { "" }
                )
            }
        }
    }
}

#[test]
fn row_as_of_equals_the_source_at_sampled_times_and_keys() {
    let rows =
        |table| format!("; INSERT INTO {table} (id, brief) SELECT generate_series(0, 3), {LONG}");
    let mut audit = Audit::start(
        &format!("{SCHEMA}{}{}", rows("cases"), rows("calendar")),
        "baseline = true",
    );
    let mut models = ["cases", "filings", "calendar"].map(|name| Model {
        name: name.into(),
        id: "id".into(),
        fee: "fee".into(),
        added: Vec::new(),
        is_partitioned: name == "filings",
    });
    let (mut rng, mut samples, mut third) = (rng(), Vec::new(), None);
    for step in 0..scaled(250) {
        let index = rng.usize(..models.len());
        let (parent, model) = (models[1].name.clone(), &mut models[index]);
        match step % 50 {
            24 | 37 => {
                audit.hub.kill();
                audit.hub.spawn();
            }
            49 => {
                let Model { name, fee, .. } = &*model;
                audit.source.sql(&format!(
                    "ALTER TABLE {name} ALTER {fee} TYPE int USING coalesce({fee}, 0) + 1"
                ));
            }
            10 => {
                _ = audit.source.sql(&match third.take() {
                    Some(partition) => format!("ALTER TABLE {parent} DETACH PARTITION {partition}"),
                    None => format!(
                        "CREATE TABLE {} PARTITION OF {parent} FOR VALUES IN (2)",
                        third.insert(format!("p{step}"))
                    ),
                })
            }
            _ if rng.u32(..6) == 0 => {
                _ = audit.source.sql(&model.alter(format!("n{step}"), &mut rng))
            }
            // A duplicate key or a missing partition fails the transaction.
            _ => {
                _ = audit.source.try_sql(
                    &Vec::from_iter((0..rng.u32(1..4)).map(|_| model.change(&mut rng))).join(";"),
                )
            }
        }
        for _ in 0..4 {
            let court = format!(r#", "court": {}"#, rng.u32(..3));
            let key = format!(
                r#"{{"{}": {}{}}}"#,
                model.id,
                rng.u32(..IDS),
                if model.is_partitioned { &court } else { "" }
            );
            samples.push(audit.sample(&model.name, &key));
        }
        // A row that changes between a rewrite and its baseline is not known for that time.
        if step % 50 == 49 {
            audit.settle();
        }
    }
    audit.settle();
    audit.assert_knows(&samples);
    let rows = samples.iter().filter(|it| it.row != "NULL").count();
    println!("{} samples, of which {rows} are rows", samples.len());
    assert!(rows * 8 > samples.len());
}
