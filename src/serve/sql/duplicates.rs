//! The errors that a primary gives for creating what exists, which clients take for success.
//!
//! A standby refuses such a statement before it looks, so waltee looks first. Each query gives the
//! primary's message, if the role could have run the statement there and the object exists.

use super::tokens::Tokens;
use crate::wire::SqlState;

/// A statement's names beyond this many bytes are not looked up.
const MAX_NAMES_SIZE: usize = 16 << 10;

const NAME: &str = "(parse_ident($1))[1]::name";
const MAY_CREATE_IN_DATABASE: &str = "has_database_privilege(current_database(), 'CREATE')";
const IS_SUPERUSER: &str = "current_setting('is_superuser')::bool";
/// The schema `n` in which the name would be created, and the name's `part`s.
const IN_SCHEMA: &str = "parse_ident($1) AS part JOIN pg_catalog.pg_namespace n \
    ON nspname = coalesce(part[cardinality(part) - 1]::name, current_schema()) AND has_schema_privilege(n.oid, 'CREATE')";
const LAST_PART: &str = "part[cardinality(part)]::name";
/// The table `t` that the second parameter names, if the role owns it.
const OWN_TABLE: &str = "t.oid = to_regclass($2) AND pg_has_role(t.relowner, 'USAGE')";

/// A way in which a statement may collide with what exists.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Duplicate {
    pub state: SqlState,
    pub query: String,
    /// Names as the client spelt them.
    pub parameters: Vec<Vec<u8>>,
}

impl Duplicate {
    pub fn of(tokens: &Tokens) -> Option<Self> {
        let found = match tokens.word(0) {
            _ if tokens.find("if not exists").is_some() => None,
            "create" => Self::of_create(tokens),
            "alter" => Self::of_members(tokens).or_else(|| Self::of_addition(tokens)),
            _ => None,
        };
        found.filter(|it| it.parameters.iter().map(Vec::len).sum::<usize>() <= MAX_NAMES_SIZE)
    }

    fn of_create(tokens: &Tokens) -> Option<Self> {
        let kind = 1 + usize::from(tokens.is_among(1, "unique unlogged materialized event"));
        let at = kind + 1 + usize::from(tokens.word(kind + 1) == "concurrently");
        let mut parameters = vec![name(tokens, at)?.0];
        let named = |what: &str, catalog: &str, column: &str, allowed: &str| {
            format!(
                "SELECT format('{what} \"%s\" already exists', {column}) FROM pg_catalog.{catalog} \
                 WHERE {column} = {NAME} AND {allowed}"
            )
        };
        let has = |attribute: &str| {
            format!(
                "(SELECT rolsuper OR {attribute} FROM pg_catalog.pg_roles WHERE rolname = current_user)"
            )
        };
        let mut state = SqlState::DUPLICATE_OBJECT;
        let query = match tokens.word(kind) {
            "publication" => {
                let is_wide = tokens
                    .find("for all")
                    .or(tokens.find("in schema"))
                    .is_some();
                let allowed = if is_wide {
                    IS_SUPERUSER
                } else {
                    MAY_CREATE_IN_DATABASE
                };
                named("publication", "pg_publication", "pubname", allowed)
            }
            "extension" => named("extension", "pg_extension", "extname", "true"),
            "role" | "user" | "group" if tokens.word(at) != "mapping" => {
                named("role", "pg_roles", "rolname", &has("rolcreaterole"))
            }
            "trigger" if tokens.word(1) == "event" => {
                named("event trigger", "pg_event_trigger", "evtname", IS_SUPERUSER)
            }
            "database" => {
                state = SqlState::DUPLICATE_DATABASE;
                named("database", "pg_database", "datname", &has("rolcreatedb"))
            }
            "schema" if tokens.word(at) != "authorization" => {
                state = SqlState::DUPLICATE_SCHEMA;
                named("schema", "pg_namespace", "nspname", MAY_CREATE_IN_DATABASE)
            }
            "table" | "sequence" | "view" => {
                state = SqlState::DUPLICATE_TABLE;
                format!(
                    "SELECT format('relation \"%s\" already exists', relname) FROM {IN_SCHEMA} \
                     JOIN pg_catalog.pg_class ON relnamespace = n.oid AND relname = {LAST_PART}"
                )
            }
            // A new type fills in a shell, and moves an array type out of its way.
            "type" | "domain" => format!(
                "SELECT format('type \"%s\" already exists', typname) FROM {IN_SCHEMA} \
                 JOIN pg_catalog.pg_type ON typnamespace = n.oid AND typname = {LAST_PART} \
                 WHERE typisdefined AND typarray <> 0"
            ),
            "index" if tokens.word(at) != "on" => {
                state = SqlState::DUPLICATE_TABLE;
                parameters.push(table(tokens, tokens.after(at + 1, "on")?)?.0);
                format!(
                    "SELECT format('relation \"%s\" already exists', i.relname) \
                     FROM pg_catalog.pg_class t JOIN pg_catalog.pg_class i USING (relnamespace) \
                     WHERE {OWN_TABLE} AND i.relname = {NAME}"
                )
            }
            "trigger" => {
                parameters.push(table(tokens, tokens.find("on")? + 1)?.0);
                format!(
                    "SELECT format('trigger \"%s\" for relation \"%s\" already exists', tgname, relname) \
                     FROM pg_catalog.pg_trigger JOIN pg_catalog.pg_class t ON t.oid = tgrelid \
                     WHERE t.oid = to_regclass($2) AND has_table_privilege(t.oid, 'TRIGGER') AND tgname = {NAME}"
                )
            }
            "policy" => {
                parameters.push(table(tokens, tokens.after(at + 1, "on")?)?.0);
                format!(
                    "SELECT format('policy \"%s\" for table \"%s\" already exists', polname, relname) \
                     FROM pg_catalog.pg_policy JOIN pg_catalog.pg_class t ON t.oid = polrelid \
                     WHERE {OWN_TABLE} AND polname = {NAME}"
                )
            }
            "function" | "procedure" | "aggregate" => {
                state = SqlState::DUPLICATE_FUNCTION;
                parameters.push(input_types(tokens, name(tokens, at)?.1)?);
                format!(
                    "SELECT format('function \"%s\" already exists with same argument types', proname) \
                     FROM {IN_SCHEMA} JOIN pg_catalog.pg_proc ON pronamespace = n.oid AND proname = {LAST_PART} \
                     WHERE array_to_string(proargtypes, ' ') = array_to_string(ARRAY(\
                     SELECT to_regtype(name)::oid FROM string_to_table($2, chr(1)) AS name), ' ', 'none')"
                )
            }
            _ => return None,
        };
        Some(Self {
            state,
            query,
            parameters,
        })
    }

    /// `ALTER TABLE ... ADD`, of a column or a constraint.
    fn of_addition(tokens: &Tokens) -> Option<Self> {
        let at = tokens.after(0, "alter table")?;
        let (table, next) = table(tokens, tokens.after(at, "if exists").unwrap_or(at))?;
        let at = tokens.after(next, "add")?;
        if tokens.is_among(at, "constraint primary unique foreign check exclude not") {
            return Self::of_constraint(tokens, at, table);
        }
        let (column, _) = name(tokens, tokens.after(at, "column").unwrap_or(at))?;
        let query = format!(
            "SELECT format('column \"%s\" of relation \"%s\" already exists', attname, relname) \
             FROM pg_catalog.pg_attribute JOIN pg_catalog.pg_class t ON t.oid = attrelid \
             WHERE {OWN_TABLE} AND attname = {NAME} AND attnum > 0"
        );
        Some(Self {
            state: SqlState::DUPLICATE_COLUMN,
            query,
            parameters: vec![column, table],
        })
    }

    fn of_constraint(tokens: &Tokens, at: usize, table: Vec<u8>) -> Option<Self> {
        let named = tokens
            .after(at, "constraint")
            .and_then(|at| name(tokens, at));
        let (state, message, condition) = match tokens.word(named.as_ref().map_or(at, |it| it.1)) {
            "primary" => (
                SqlState::INVALID_TABLE_DEFINITION,
                r#"multiple primary keys for table "%2$s" are not allowed"#,
                "contype = 'p' AND $1 <> ''".to_owned(),
            ),
            _ if named.is_none() => return None,
            "unique" | "exclude" => (
                SqlState::DUPLICATE_TABLE,
                r#"relation "%s" already exists"#,
                format!("conname = {NAME} AND contype IN ('p', 'u', 'x')"),
            ),
            _ => (
                SqlState::DUPLICATE_OBJECT,
                r#"constraint "%s" for relation "%s" already exists"#,
                format!("conname = {NAME} AND conislocal"),
            ),
        };
        let query = format!(
            "SELECT format('{message}', conname, relname) \
             FROM pg_catalog.pg_constraint JOIN pg_catalog.pg_class t ON t.oid = conrelid \
             WHERE {OWN_TABLE} AND {condition}"
        );
        Some(Self {
            state,
            query,
            parameters: vec![named.map_or(b"key".into(), |it| it.0), table],
        })
    }

    /// `ALTER PUBLICATION ... ADD`, whose tables are added before its schemas.
    fn of_members(tokens: &Tokens) -> Option<Self> {
        let (publication, next) = name(tokens, tokens.after(0, "alter publication")?)?;
        let add = tokens.after(next, "add")? - 1;
        let (mut tables, mut schemas, mut in_schemas) = (Vec::new(), Vec::new(), false);
        for before in tokens
            .outermost()
            .filter(|&at| at == add || tokens.is(at, b','))
        {
            let mut at = before + 1;
            for (words, are_schemas) in [("table", false), ("tables in schema", true)] {
                if let Some(next) = tokens.after(at, words) {
                    (at, in_schemas) = (next, are_schemas);
                }
            }
            let list = if in_schemas {
                &mut schemas
            } else {
                &mut tables
            };
            list.push(table(tokens, at)?.0);
        }
        let listed = |parameter, resolve| {
            format!(
                "SELECT {resolve}(name) AS id, place FROM string_to_table({parameter}, chr(1)) WITH ORDINALITY AS given (name, place)"
            )
        };
        let mut members = "SELECT 'relation', relname, 1, place FROM tables \
            JOIN pg_catalog.pg_publication_rel ON prrelid = id AND prpubid = p.oid \
            JOIN pg_catalog.pg_class c ON c.oid = id AND pg_has_role(relowner, 'USAGE')"
            .to_owned();
        if !schemas.is_empty() {
            members += &format!(
                " UNION ALL SELECT 'schema', nspname, 2, place FROM schemas \
                 JOIN pg_catalog.pg_publication_namespace ON pnnspid = id AND pnpubid = p.oid \
                 JOIN pg_catalog.pg_namespace n ON n.oid = id AND {IS_SUPERUSER}"
            );
        }
        let query = format!(
            "WITH tables AS ({}), schemas AS ({}) \
             SELECT format('%s \"%s\" is already member of publication \"%s\"', kind, member, pubname) \
             FROM pg_catalog.pg_publication p, LATERAL ({members}) AS members (kind, member, turn, place) \
             WHERE pubname = {NAME} AND NOT puballtables AND pg_has_role(pubowner, 'USAGE') \
             AND NOT EXISTS (SELECT FROM tables WHERE id IS NULL UNION ALL SELECT FROM schemas WHERE id IS NULL) \
             ORDER BY turn, place LIMIT 1",
            listed("$2", "to_regclass"),
            listed("$3", "to_regnamespace"),
        );
        Some(Self {
            state: SqlState::DUPLICATE_OBJECT,
            query,
            parameters: vec![publication, tables.join(&1), schemas.join(&1)],
        })
    }
}

/// Returns the name that starts at `index`, and the index after it.
fn name(tokens: &Tokens, index: usize) -> Option<(Vec<u8>, usize)> {
    let last = tokens.end_of_name(index)?;
    let parts = (index..=last).flat_map(|at| tokens.text(at..=at));
    Some((parts.copied().collect(), last + 1))
}

fn table(tokens: &Tokens, index: usize) -> Option<(Vec<u8>, usize)> {
    name(tokens, tokens.after(index, "only").unwrap_or(index))
}

/// Returns the types of the input parameters in the list that opens at `open`, parted by byte 1.
fn input_types(tokens: &Tokens, open: usize) -> Option<Vec<u8>> {
    /// The second words of types, which tell that the first is not a parameter's name.
    const WITHIN_TYPE: &str =
        "precision varying with without array year month day hour minute second";
    let (mut types, mut first, mut end, mut depth) = (Vec::new(), open + 1, None, 0_usize);
    for at in tokens
        .indexes()
        .skip(open + 1)
        .filter(|_| tokens.is(open, b'('))
    {
        let is_last = tokens.is(at, b')') && depth == 0;
        if !is_last && (depth > 0 || !tokens.is(at, b',')) {
            depth += usize::from(tokens.is(at, b'(') || tokens.is(at, b'['));
            depth = depth.checked_sub(usize::from(tokens.is(at, b')') || tokens.is(at, b']')))?;
            if tokens.word(at) == "default" || tokens.is(at, b'=') {
                end.get_or_insert(at);
            }
            continue;
        }
        let (last, is_output) = (end.take().unwrap_or(at) - 1, tokens.word(first) == "out");
        first += usize::from(tokens.is_among(first, "in inout variadic"));
        let is_named = first < last
            && !tokens.name(first + 1).is_empty()
            && !tokens.is_among(first + 1, WITHIN_TYPE);
        first += usize::from(is_named);
        let is_unusual = |at| {
            tokens.is_among(at, "in out inout variadic order")
                || tokens.is(at, b'%')
                || tokens.is(at, b'*')
        };
        if first <= last && !is_output {
            if (first..=last).any(is_unusual) {
                return None;
            }
            types.push(tokens.text(first..=last));
        }
        if is_last {
            return Some(types.join(&1));
        }
        first = at + 1;
    }
    None
}
