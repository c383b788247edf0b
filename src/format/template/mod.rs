//! The users' own formats: a Jinja template that is rendered once for each JSON line.

mod concat;
mod filters;
mod printing;

use std::fmt;
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use minijinja::machinery::{Instruction, get_compiled_template};
use minijinja::syntax::SyntaxConfig;
use minijinja::{Environment, Error, ErrorKind, UndefinedBehavior, Value};

pub struct Template {
    environment: Environment<'static>,
    /// Its file, for messages.
    name: String,
}

impl Template {
    /// Fails for whatever can be seen to be wrong without a line, and says where.
    pub fn load(path: &Path) -> Result<Self> {
        let name = path.display().to_string();
        let source =
            std::fs::read_to_string(path).with_context(|| format!("cannot read {name}"))?;
        Self::compile(name, &source)
    }

    fn compile(name: String, source: &str) -> Result<Self> {
        let mut environment = Environment::new();
        let syntax = SyntaxConfig::builder()
            .keep_trailing_newline(true)
            .build()?;
        environment.set_syntax(syntax.clone());
        environment.set_undefined_behavior(UndefinedBehavior::SemiStrict);
        environment.set_auto_escape_callback(printing::escaping);
        environment.set_formatter(printing::print);
        environment.add_filter(concat::FILTER, concat::concat);
        filters::add_to(&mut environment);
        // An editor's byte order mark would otherwise begin every record.
        let source = source.trim_start_matches('\u{feff}');
        let added = concat::replace_operators(source, &syntax)
            .and_then(|source| environment.add_template_owned(name.clone(), source));
        let this = Self { environment, name };
        added.map_err(|error| this.describe(&error, error.line()))?;
        this.check_names()?;
        Ok(this)
    }

    /// Appends what the template gives for one JSON line. After an error, `out` may end with a part of that.
    pub fn render(&self, line: &[u8], out: &mut Vec<u8>) -> Result<()> {
        let members: Value = serde_json::from_slice(line)?;
        let template = self.environment.get_template(&self.name)?;
        let rendered = template.render_captured_to(members, out);
        rendered
            .map(drop)
            .map_err(|error| self.describe(&error, error.line()))
    }

    /// The engine would look for a filter or a test only when a line comes to need it.
    fn check_names(&self) -> Result<()> {
        let template = self.environment.get_template(&self.name)?;
        let (instructions, mut state) = (
            &get_compiled_template(&template).instructions,
            template.new_state(),
        );
        for (index, instruction) in (0..).map_while(|index| Some((index, instructions.get(index)?)))
        {
            let (name, tried) = match *instruction {
                Instruction::ApplyFilter(name, ..) => {
                    (name, state.apply_filter(name, &[]).map(drop))
                }
                Instruction::PerformTest(name, ..) => {
                    (name, state.perform_test(name, &[]).map(drop))
                }
                _ => continue,
            };
            if let Err(kind @ (ErrorKind::UnknownFilter | ErrorKind::UnknownTest)) =
                tried.map_err(|it| it.kind())
            {
                return Err(self.describe(
                    &Error::new(kind, name.to_owned()),
                    instructions.get_line(index),
                ));
            }
        }
        Ok(())
    }

    fn describe(&self, error: &Error, line: Option<usize>) -> anyhow::Error {
        let line = line.map_or(String::new(), |it| format!(", line {it}"));
        let detail = error.detail().map_or(String::new(), |it| format!(": {it}"));
        anyhow!("{}{line}: {}{detail}", self.name, error.kind())
    }
}

impl fmt::Debug for Template {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.name.fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LINE: &str = r#"{"op":"insert","new":{"id":7,"name":"O'Neil & \"Sö\"\n<b>","note":null,"empty":"","sealed":true,"rate":0.30000000000000004,"bell":"\u0007","raw":{"hex":"e9"}},"unchanged":["brief"]}"#;

    fn render(name: &str, source: &str) -> String {
        let mut out = Vec::new();
        let rendered = Template::compile(name.into(), source)
            .and_then(|it| it.render(LINE.as_bytes(), &mut out));
        rendered.map_or_else(
            |error| error.to_string(),
            |()| String::from_utf8(out).unwrap(),
        )
    }

    #[test]
    fn the_extension_decides_how_values_are_escaped() {
        let source =
            "{{ new.name }}|{{ new.note }}|{{ new.sealed }}|{{ new.rate }}|{{ new.raw }}\n";
        for (name, expected) in [
            (
                "t.XML.j2",
                r#"O&apos;Neil &amp; &quot;Sö&quot;&#10;&lt;b&gt;||true|0.30000000000000004|{&quot;hex&quot;:&quot;e9&quot;}"#,
            ),
            (
                "t.json",
                r#""O'Neil & \"Sö\"\n<b>"|null|true|0.30000000000000004|{"hex":"e9"}"#,
            ),
            (
                "t.txt",
                "O'Neil & \"Sö\"\n<b>||true|0.30000000000000004|{\"hex\":\"e9\"}",
            ),
        ] {
            assert_eq!(render(name, source), format!("{expected}\n"));
        }
        assert_eq!(
            render(
                "t.xml",
                "{% macro e(x) %}<e>{{ x }}</e>{% endmacro %}{{ e('&') }}{{ '<' | e }}"
            ),
            "<e>&amp;</e>&lt;"
        );
    }

    #[test]
    fn csv_is_what_copy_reads_and_fixed_fields_keep_their_width() {
        for (source, expected) in [
            (
                "{{ [new.id, new.name, new.note, new.empty, 'a;b'] | csv }}",
                "7,\"O'Neil & \"\"Sö\"\"\n<b>\",,\"\",a;b",
            ),
            ("{{ {'b': 'x;y', 'a': 1} | csv(';') }}", "\"x;y\";1"),
            (
                "{{ new.note | replace('a', '') | trim | upper | string }}|{{ [new.note, true] | join(',') }}|{{ '%s.' | format(new.note) }}",
                "|,true|.",
            ),
            (
                "{{ [new.note | trim, new.sealed | upper, ' a' | trim] | csv }}",
                ",TRUE,a",
            ),
            ("{{ 'a,b' | csv }}", "\"a,b\""),
            (
                "{{ 'Sö' | fixed(4) }}|{{ 'Sö' | fixed(4, bytes=true) }}|{{ new.note | fixed(2) }}|",
                "Sö  |Sö |  |",
            ),
            (
                "{{ -7 | fixed(4, align='right', fill='0') }}|{{ 'Söa' | fixed(2, cut=true, bytes=true) }}|",
                "-007|S |",
            ),
        ] {
            assert_eq!(render("t.txt", source), expected);
        }
    }

    #[test]
    fn a_concatenation_spells_its_operands_as_they_print() {
        for (source, expected) in [
            ("{{ new.note ~ new.sealed ~ new.note }}", "true"),
            ("ö ~ {{ '~ö' ~ (new.empty or new.note)~new.note}}", "ö ~ ~ö"),
            (
                "{{ 'n' ~ new.id * new.sealed ~ 's' * (new.id != 1) }}",
                "n7s",
            ),
            ("{{ new.id * 2 ~ '-' * 2 ~ -new.id }}", "14---7"),
            (
                "{{ (op ~\n new.note) | upper ~ [new.note] }}",
                "INSERT[null]",
            ),
            (
                "{% set it = op ~ new.note if op ~ none == op %}{{ it }}",
                "insert",
            ),
            ("{{ op ~ ('!' if false) ~ new.note is none }}", "inserttrue"),
            ("\n{{ op ~ new.nmae }}", "t.txt, line 2: undefined value"),
        ] {
            assert_eq!(render("t.txt", source), expected);
        }
        assert_eq!(
            render("t.xml", "{{ '<' | safe ~ '<' ~ new.note }}"),
            "<&lt;"
        );
        assert_eq!(
            render("t.json", "{{ '[' | safe ~ new.note ~ ',' | safe ~ op }}"),
            r#"[null,"insert""#
        );
    }

    #[test]
    fn a_mistake_is_named_with_its_line() {
        for (source, expected) in [
            ("\n{% if %}", "t.xml, line 2: syntax error"),
            (
                "{% if false %}\n\n{{ op | uper }}{% endif %}",
                "t.xml, line 3: unknown filter: uper",
            ),
            (
                "{% if false %}{{ op is od }}{% endif %}",
                "t.xml, line 1: unknown test: od",
            ),
            ("\n{{ new.nmae }}", "t.xml, line 2: undefined value"),
            ("{{ [new.nmae] | join }}", "t.xml, line 1: undefined value"),
            ("{{ {'a': [new.nmae]} }}", "t.xml, line 1: undefined value"),
            (
                "{{ {'a': new.nmae} | tojson }}",
                "t.xml, line 1: undefined value",
            ),
            (
                "{{ new | csv }}",
                "t.xml, line 1: invalid operation: the row lacks the long values",
            ),
            ("{{ [new.nmae] | csv }}", "t.xml, line 1: undefined value"),
            (
                "{{ new.bell }}",
                "t.xml, line 1: invalid operation: XML cannot hold U+0007",
            ),
            (
                "{{ op | fixed(2) }}",
                "t.xml, line 1: invalid operation: a value is longer than its 2",
            ),
            (
                "{{ new.name | fixed(99) }}",
                "t.xml, line 1: invalid operation: a line break",
            ),
        ] {
            let error = render("t.xml", source);
            assert!(error.starts_with(expected), "{error}");
        }
    }
}
