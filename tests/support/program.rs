//! Shell scripts as the programs of command targets.

use std::path::Path;

/// It appends each transaction to the file `$1` when its `commit` has come, and then answers.
pub const STORE_TRANSACTIONS: &str = r#"echo $$ > "$1.pid"; whole=
while IFS= read -r line; do
    whole="$whole$line
"
    case $line in *commit*) printf %s "$whole" >> "$1"; whole=; echo ok; esac
done"#;

/// Returns the keys of a command target that runs `script`.
pub fn shell_target(script: &str, argument: &Path) -> String {
    let words = ["sh", "-c", script, "sh", argument.to_str().unwrap()];
    format!(
        "kind = 'command'\ncommand = {}\n",
        toml::Value::from(words.to_vec())
    )
}
