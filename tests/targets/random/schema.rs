//! A model of the counties' schema, which gives random migrations and writes that always succeed.

use fastrand::Rng;

pub const SETUP: &str = r#"
CREATE SEQUENCE ids;
CREATE TYPE mood AS ENUM ('label_0');
CREATE TYPE address AS (street text, zip int);
CREATE TYPE span AS RANGE (subtype = float8);
CREATE DOMAIN fee AS numeric(8, 2);
CREATE PROCEDURE drop_keys(t regclass) LANGUAGE plpgsql AS $$
DECLARE it text;
BEGIN
    FOR it IN SELECT conname FROM pg_constraint WHERE conrelid = t AND contype = 'p' LOOP
        EXECUTE format('ALTER TABLE %s DROP CONSTRAINT %I', t, it);
    END LOOP;
    FOR it IN SELECT indexrelid::regclass FROM pg_index WHERE indrelid = t LOOP
        EXECUTE 'DROP INDEX ' || it;
    END LOOP;
END $$;
"#;

/// A type, and the SQL for a value of it from the number `#`.
type Kind = (&'static str, &'static str);

/// One column can hold the values of all types of a family, with their meaning.
pub const FAMILIES: [&[Kind]; 13] = [
    &[
        ("smallint", "#"),
        ("integer", "# * 1001"),
        ("bigint", "# * 100000000001"),
        ("numeric(20,2)", "# / 7.0"),
        ("numeric(24,4)", "# / 7.0"),
        ("fee", "# / 3.0"),
    ],
    &[
        ("character varying(20)", "E'a\\t''é' || #"),
        ("character varying(40)", "' ' || # || ' '"),
        (
            "text",
            "CASE WHEN # < 100 THEN long_text(#) ELSE md5(#::text) END",
        ),
    ],
    &[("real", "# / 7.0"), ("double precision", "# / 7.0")],
    &[
        ("date", "date '2020-01-01' + #"),
        (
            "timestamp without time zone",
            "timestamp '2020-01-01' + # * interval '1.001 hour'",
        ),
    ],
    &[
        ("timestamp(0) with time zone", "to_timestamp(# * 1001)"),
        ("timestamp with time zone", "to_timestamp(# * 1001.001)"),
    ],
    &[
        ("integer[]", "ARRAY[#, NULL, 2]"),
        ("bigint[]", "ARRAY[# * 100000000001]"),
    ],
    &[(
        "mood",
        "(enum_range(NULL::mood))[1 + # % cardinality(enum_range(NULL::mood))]",
    )],
    &[(
        "address",
        "jsonb_populate_record(NULL::address, jsonb_build_object('street', 'a \"b\" ' || #, 'zip', #, 'f0', 1, 'f1', 2))",
    )],
    &[("mood[]", "(enum_range(NULL::mood))[1 : 1 + # % 3]")],
    &[("span", "span(#, 2000)")],
    &[("uuid", "md5(#::text)")],
    &[("jsonb", "jsonb_build_object('n', #)")],
    &[("character(3)", "#::text"), ("character(6)", "#::text")],
];
pub const LONG_TEXT: &str = "CREATE FUNCTION long_text(int) RETURNS text \
    RETURN (SELECT string_agg(md5((n + $1)::text), '') FROM generate_series(1, 200) n);";
const RANDOM: &str = "(random() * 999)::int";
const TABLE_NAMES: usize = 9;
const COLUMN_NAMES: usize = 8;

#[derive(Clone, Default)]
pub struct Schema {
    tables: Vec<Table>,
    labels: Vec<String>,
    fields: Vec<String>,
    serial: usize,
}

/// Beside `columns` it has a unique number, and a column `part` by which it may be partitioned.
#[derive(Clone)]
struct Table {
    name: String,
    id: &'static str,
    columns: Vec<Column>,
    /// The name of each partition, and its value of `part`.
    partitions: Option<Vec<(String, usize)>>,
    unlogged: bool,
}

#[derive(Clone)]
struct Column {
    name: String,
    kind: Kind,
    generated: bool,
}

/// One step of the migrations. Most can be part of a larger transaction.
pub struct Migration {
    pub sql: String,
    pub stands_alone: bool,
    pub after: Schema,
}

fn pick<'a, T>(rng: &mut Rng, items: &'a [T]) -> Option<&'a T> {
    rng.choice(items)
}

fn value((kind, sql): Kind, number: &str) -> String {
    format!("({})::{kind}", sql.replace('#', &format!("({number})")))
}

/// A column's name mostly goes with one family, so that sources do not conflict all the time.
fn kind_for(rng: &mut Rng, column: &str) -> Kind {
    let usual = usize::from(column.as_bytes()[1] - b'0');
    let family = if rng.u8(..4) > 0 {
        usual
    } else {
        rng.usize(..FAMILIES.len())
    };
    *pick(rng, FAMILIES[family]).unwrap()
}

impl Schema {
    pub fn new() -> Self {
        Self {
            labels: vec!["label_0".into()],
            ..Self::default()
        }
    }

    pub fn migrate(&self, rng: &mut Rng) -> Migration {
        loop {
            let mut after = self.clone();
            after.serial += 1;
            let sql = match rng.u8(..12) {
                _ if self.tables.len() < 3 => after.create_table(rng),
                0 => after.create_table(rng),
                1 => after.alter_type(rng),
                2..=4 => after.alter_table(rng),
                5 | 6 => after.alter_partitions(rng),
                _ => after.alter_columns(rng),
            };
            if let Some(sql) = sql {
                let stands_alone = sql.starts_with("VACUUM") || sql.contains("ADD VALUE");
                return Migration {
                    sql,
                    stands_alone,
                    after,
                };
            }
        }
    }

    /// Returns a statement that changes rows.
    pub fn write(&self, rng: &mut Rng) -> String {
        let Some(table @ Table { name, id, .. }) = pick(rng, &self.tables) else {
            return "SELECT".into();
        };
        let some = format!("{id} % {} = {}", rng.u8(3..12), rng.u8(..3));
        match (
            rng.u8(..100),
            pick(rng, &table.columns).filter(|it| !it.generated),
        ) {
            (0, _) => format!("TRUNCATE {name}"),
            (1..20, _) => format!("DELETE FROM {name} WHERE {some}"),
            (20..26, _) => format!("UPDATE {name} SET {id} = nextval('ids') WHERE {some}"),
            (26..32, _) => format!("UPDATE {name} SET part = {} WHERE {some}", table.part(rng)),
            (32..36, Some(column)) => {
                format!("UPDATE {name} SET {} = NULL WHERE {some}", column.name)
            }
            (36..60, Some(column)) => format!(
                "UPDATE {name} SET {} = {} WHERE {some}",
                column.name,
                value(column.kind, RANDOM)
            ),
            _ => table.insert(name, table.part(rng), rng),
        }
    }

    fn free_name(&self, rng: &mut Rng) -> Option<String> {
        let name = format!("t{}", rng.usize(..TABLE_NAMES));
        let has = |table: &Table| {
            table.name == name || table.partitions.iter().flatten().any(|it| it.0 == name)
        };
        (!self.tables.iter().any(has)).then_some(name)
    }

    fn create_table(&mut self, rng: &mut Rng) -> Option<String> {
        let name = self.free_name(rng).filter(|_| self.tables.len() < 6)?;
        let partitions = (rng.u8(..3) == 0).then(|| vec![(format!("p{}", self.serial), 0)]);
        let mut table = Table {
            name,
            id: "id",
            columns: Vec::new(),
            partitions,
            unlogged: false,
        };
        for name in Vec::from_iter((0..4).map(|_| format!("c{}", rng.usize(..COLUMN_NAMES)))) {
            if table.columns.iter().all(|it| it.name != name) {
                table.columns.push(Column {
                    kind: kind_for(rng, &name),
                    name,
                    generated: false,
                });
            }
        }
        let columns = String::from_iter(
            table
                .columns
                .iter()
                .map(|it| format!(", {} {}", it.name, it.kind.0)),
        );
        let name = &table.name;
        let mut sql = format!(
            "CREATE TABLE {name} (id int NOT NULL, part int NOT NULL{columns}, PRIMARY KEY (id, part))"
        );
        for (partition, _) in table.partitions.iter().flatten() {
            sql += &format!(
                " PARTITION BY LIST (part); CREATE TABLE {partition} PARTITION OF {name} FOR VALUES IN (0)"
            );
        }
        self.tables.push(table);
        Some(sql)
    }

    fn alter_type(&mut self, rng: &mut Rng) -> Option<String> {
        let (new, at, field) = (
            format!("label_{}", self.serial),
            rng.usize(..self.labels.len()),
            format!("f{}", rng.u8(..2)),
        );
        Some(match rng.u8(..4) {
            0 | 1 if self.labels.len() < 12 => {
                self.labels.insert(at, new.clone());
                format!(
                    "ALTER TYPE mood ADD VALUE '{new}' BEFORE '{}'",
                    self.labels[at + 1]
                )
            }
            0..=2 => format!(
                "ALTER TYPE mood RENAME VALUE '{}' TO '{new}'",
                std::mem::replace(&mut self.labels[at], new.clone())
            ),
            _ if self.fields.contains(&field) => {
                self.fields.retain(|it| *it != field);
                format!("ALTER TYPE address DROP ATTRIBUTE {field}")
            }
            _ => {
                self.fields.push(field.clone());
                format!("ALTER TYPE address ADD ATTRIBUTE {field} int")
            }
        })
    }

    fn alter_table(&mut self, rng: &mut Rng) -> Option<String> {
        let (free, count, serial) = (self.free_name(rng), self.tables.len(), self.serial);
        let unlogged = self
            .tables
            .iter()
            .position(|it| it.unlogged)
            .filter(|_| rng.bool());
        let (at, other) = (unlogged.unwrap_or(rng.usize(..count)), rng.usize(..count));
        let table = &mut self.tables[at];
        let (name, id, is_plain) = (table.name.clone(), table.id, table.partitions.is_none());
        let rename = |from: &str, to: &str| format!("ALTER TABLE {from} RENAME TO {to};");
        Some(match unlogged.map_or(rng.u8(..12), |_| 0) {
            0 if is_plain => {
                table.unlogged = !table.unlogged;
                format!(
                    "ALTER TABLE {name} SET {}LOGGED",
                    if table.unlogged { "UN" } else { "" }
                )
            }
            1 => {
                self.tables.remove(at);
                format!("DROP TABLE {name}")
            }
            2 | 3 => {
                table.name = free?;
                rename(&name, &table.name)
            }
            4 if at != other => {
                let other = std::mem::replace(&mut self.tables[other].name, name.clone());
                self.tables[at].name.clone_from(&other);
                rename(&name, "passing") + &rename(&other, &name) + &rename("passing", &other)
            }
            // A new table is filled, and takes the place of the old one, which may be kept.
            5..=7 if is_plain => {
                let (old, columns) = (table.clone(), table.stored_columns());
                table.unlogged = false;
                let retype = table.retype("fresh", rng).filter(|_| rng.bool());
                if retype.is_none() {
                    table.columns.clone_from(&old.columns);
                }
                let kept = free.filter(|_| count < 6 && rng.bool());
                let end = kept
                    .as_ref()
                    .map_or(format!("DROP TABLE {name};"), |it| rename(&name, it));
                self.tables.extend(kept.map(|name| Table { name, ..old }));
                format!(
                    "CREATE TABLE fresh (LIKE {name} INCLUDING ALL); INSERT INTO fresh ({columns}) SELECT {columns} FROM {name} WHERE {id} % 9 > 0; {}; {end} {}",
                    retype.unwrap_or_default(),
                    rename("fresh", &name)
                )
            }
            8 => format!("VACUUM FULL {name}"),
            _ => {
                let key = if is_plain && rng.bool() {
                    id.to_owned()
                } else {
                    format!("{id}, part")
                };
                let (add, identity) = match rng.u8(..8) {
                    0 => (String::new(), "DEFAULT".into()),
                    1 => (String::new(), "FULL".into()),
                    2 if is_plain => (
                        format!("CREATE UNIQUE INDEX key_{serial} ON {name} ({key});"),
                        format!("USING INDEX key_{serial}"),
                    ),
                    3 => (
                        format!("ALTER TABLE {name} ADD PRIMARY KEY ({key}) DEFERRABLE;"),
                        "FULL".into(),
                    ),
                    n => (
                        format!("ALTER TABLE {name} ADD PRIMARY KEY ({key});"),
                        ["FULL", "DEFAULT"][usize::from(n > 4)].into(),
                    ),
                };
                let identity: String = identity;
                format!(
                    "CALL drop_keys('{name}'); {add} ALTER TABLE {name} REPLICA IDENTITY {identity}"
                )
            }
        })
    }

    fn alter_partitions(&mut self, rng: &mut Rng) -> Option<String> {
        let (free, count, new) = (
            self.free_name(rng),
            self.tables.len(),
            format!("p{}", self.serial),
        );
        let table = &mut self.tables[rng.usize(..count)];
        let (model, part) = (table.clone(), rng.usize(..4));
        let (name, partitions) = (&model.name, table.partitions.as_mut()?);
        let Some(at) = partitions.iter().position(|it| it.1 == part) else {
            partitions.push((new.clone(), part));
            return Some(match rng.bool() {
                true => format!("CREATE TABLE {new} PARTITION OF {name} FOR VALUES IN ({part})"),
                false => format!(
                    "CREATE TABLE {new} (LIKE {name} INCLUDING ALL); {}; ALTER TABLE {name} ATTACH PARTITION {new} FOR VALUES IN ({part})",
                    model.insert(&new, part, rng)
                ),
            });
        };
        let old = partitions[at].0.clone();
        Some(match rng.u8(..3) {
            0 => {
                partitions[at].0 = free?;
                format!("ALTER TABLE {old} RENAME TO {}", partitions[at].0)
            }
            _ if partitions.len() == 1 => return None,
            1 => format!("DROP TABLE {}", partitions.remove(at).0),
            _ => {
                partitions.remove(at);
                let sql = format!("ALTER TABLE {name} DETACH PARTITION {old}");
                self.tables.push(Table {
                    name: old,
                    partitions: None,
                    ..model
                });
                sql
            }
        })
    }

    fn alter_columns(&mut self, rng: &mut Rng) -> Option<String> {
        let table = rng.choice(&mut self.tables)?;
        let (name, new) = (
            table.name.clone(),
            format!("c{}", rng.usize(..COLUMN_NAMES)),
        );
        let taken = table.columns.iter().position(|it| it.name == new);
        let at = rng.choice(0..table.columns.len());
        let alter = |action: String| format!("ALTER TABLE {name} {action};");
        let rename = |from: &str, to: &str| alter(format!("RENAME {from} TO {to}"));
        Some(match (rng.u8(..14), taken) {
            (0..=2, None) => {
                let kind = kind_for(rng, &new);
                let defaults = [
                    String::new(),
                    format!("DEFAULT {}", value(kind, "123")),
                    format!("DEFAULT {}", value(kind, RANDOM)),
                ];
                table.columns.push(Column {
                    name: new.clone(),
                    kind,
                    generated: false,
                });
                alter(format!("ADD {new} {} {}", kind.0, pick(rng, &defaults)?))
            }
            (3, None) => {
                table.columns.push(Column {
                    name: new.clone(),
                    kind: FAMILIES[0][1],
                    generated: true,
                });
                alter(format!(
                    "ADD {new} integer GENERATED ALWAYS AS (part * {}) STORED",
                    rng.u8(2..9)
                ))
            }
            (3, Some(at)) if table.columns[at].generated => {
                table.columns[at].generated = false;
                alter(format!("ALTER {new} DROP EXPRESSION"))
            }
            (0..=2, Some(at)) => alter(format!("DROP {}", table.columns.remove(at).name)),
            (4 | 5, None) => rename(
                &std::mem::replace(&mut table.columns[at?].name, new.clone()),
                &new,
            ),
            (4 | 5, Some(other)) if Some(other) != at => {
                let old = std::mem::replace(&mut table.columns[at?].name, new.clone());
                table.columns[other].name.clone_from(&old);
                rename(&old, "passing") + &rename(&new, &old) + &rename("passing", &new)
            }
            // A new column is filled, and takes the place of the old one.
            (6 | 7, Some(at)) => {
                let kind = kind_for(rng, &new);
                table.columns.remove(at);
                table.columns.push(Column {
                    name: new.clone(),
                    kind,
                    generated: false,
                });
                let fill = format!("UPDATE {name} SET fresh = {};", value(kind, RANDOM));
                let end = match rng.bool() {
                    true => alter(format!("DROP {new}")) + &rename("fresh", &new),
                    false => {
                        rename(&new, "former")
                            + &rename("fresh", &new)
                            + &alter("DROP former".into())
                    }
                };
                alter(format!("ADD fresh {}", kind.0)) + &fill + &end
            }
            (8, _) => {
                let new = if table.id == "id" { "case_no" } else { "id" };
                rename(std::mem::replace(&mut table.id, new), new)
            }
            (9, _) => alter(format!(
                "ALTER {} TYPE {}",
                table.id,
                pick(rng, &["int", "bigint"])?
            )),
            (10, Some(at)) if !table.columns[at].generated => alter(format!(
                "ALTER {new} SET DEFAULT {}",
                value(table.columns[at].kind, "321")
            )),
            _ => table.retype(&name, rng)?,
        })
    }
}

impl Table {
    fn part(&self, rng: &mut Rng) -> usize {
        (self.partitions.as_ref()).map_or(rng.usize(..4), |all| pick(rng, all).unwrap().1)
    }

    fn stored_columns(&self) -> String {
        let stored = self.columns.iter().filter(|it| !it.generated);
        format!(
            "{}, part{}",
            self.id,
            String::from_iter(stored.map(|it| format!(", {}", it.name)))
        )
    }

    fn insert(&self, table: &str, part: usize, rng: &mut Rng) -> String {
        let given: Vec<_> = self
            .columns
            .iter()
            .filter(|it| !it.generated && rng.u8(..6) > 0)
            .collect();
        let names = String::from_iter(given.iter().map(|it| format!(", {}", it.name)));
        let values = String::from_iter(
            given
                .iter()
                .map(|it| format!(", {}", value(it.kind, RANDOM))),
        );
        format!(
            "INSERT INTO {table} ({}, part{names}) SELECT nextval('ids'), {part}{values} FROM generate_series(1, {})",
            self.id,
            rng.u8(1..6)
        )
    }

    /// Retypes a column, by PostgreSQL's own cast where that cannot fail.
    fn retype(&mut self, table: &str, rng: &mut Rng) -> Option<String> {
        let column = rng.choice(&mut self.columns).filter(|it| !it.generated)?;
        let (old, name) = (column.kind, &column.name);
        let family = FAMILIES.iter().find(|it| it.contains(&old))?;
        let wider = family
            .iter()
            .skip_while(|it| **it != old)
            .skip(1)
            .filter(|it| it.0 != "fee");
        let zoned = (old.0 == FAMILIES[3][1].0).then_some(&FAMILIES[4][1]);
        let cast = pick(
            rng,
            &Vec::from_iter(wider.chain(zoned).chain([&FAMILIES[1][2]])),
        )
        .map(|it| **it)
        .filter(|_| rng.bool());
        column.kind = cast.unwrap_or_else(|| kind_for(rng, name));
        let using = cast.map_or(format!("USING {}", value(column.kind, RANDOM)), |_| {
            String::new()
        });
        Some(format!(
            "ALTER TABLE {table} ALTER {name} DROP DEFAULT, ALTER {name} TYPE {} {using}",
            column.kind.0
        ))
    }
}
