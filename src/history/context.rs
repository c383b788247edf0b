//! `waltee log --context`.

use anyhow::{Result, ensure};
use serde_json::Value;

use crate::names::unquote;

/// `NAME=VALUE` for a member at any depth, JSON that the context contains, or text within a value.
#[derive(Clone)]
pub struct ContextTest(String);

impl ContextTest {
    pub fn parse(text: &str) -> Result<Self> {
        ensure!(!text.trim().is_empty(), "write some text, or NAME=VALUE");
        Ok(Self(text.trim().to_owned()))
    }

    pub fn passes(&self, context: &Value) -> bool {
        match (serde_json::from_str(&self.0), self.0.split_once('=')) {
            (Ok(object @ Value::Object(_)), _) if context.is_object() => contains(context, &object),
            (_, Some((name, value))) if !context.is_string() => {
                let value = unquote(&unquote(value.trim(), '\''), '"');
                let path: Vec<_> = name.trim().split('.').collect();
                let is_equal = |it: &Value| !it.is_object() && text(it) == value;
                any_part(context, &|part| {
                    let nested = path.iter().try_fold(part, |it, name| it.get(name));
                    let member = part.get(name.trim()).or(nested);
                    member.is_some_and(|it| {
                        is_equal(it) || it.as_array().is_some_and(|all| all.iter().any(is_equal))
                    })
                })
            }
            _ => any_part(context, &|it| {
                !it.is_object() && !it.is_array() && text(it).contains(&self.0)
            }),
        }
    }
}

fn text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), Into::into)
}

/// Whether the value, or one within it, passes the test.
fn any_part(value: &Value, test: &dyn Fn(&Value) -> bool) -> bool {
    let members = value.as_object().into_iter().flat_map(|it| it.values());
    let mut parts = members.chain(value.as_array().into_iter().flatten());
    test(value) || parts.any(|it| any_part(it, test))
}

/// It is `jsonb`'s operator `@>`.
fn contains(whole: &Value, part: &Value) -> bool {
    match (whole, part) {
        (Value::Object(whole), Value::Object(part)) => {
            (part.iter()).all(|(name, part)| whole.get(name).is_some_and(|it| contains(it, part)))
        }
        (Value::Array(whole), Value::Array(part)) => {
            (part.iter()).all(|part| whole.iter().any(|it| contains(it, part)))
        }
        _ => whole == part,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_member_must_be_equal_and_bare_text_need_only_occur() {
        let context =
            json!({"user": "ann lee", "badge": 17, "app": {"name": "docket"}, "xids": [7, 9]});
        let passes = |test, context: &Value| ContextTest::parse(test).unwrap().passes(context);
        for test in [
            "user=ann lee",
            "user = 'ann lee'",
            "badge=17",
            "app.name=docket",
            "name=docket",
            "xids=9",
            "ann",
            r#"{"badge": 17}"#,
        ] {
            assert!(passes(test, &context), "{test}");
        }
        for test in [
            "user=ann",
            "badge=1",
            "user=docket",
            "badge",
            r#"{"badge": 18}"#,
        ] {
            assert!(!passes(test, &context), "{test}");
        }
        assert!(passes("user=ann", &json!("app=docket user=ann")));
    }
}
