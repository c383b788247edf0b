//! Databases and clients in encodings other than UTF-8.

use crate::support::*;

const SERVER_ENCODINGS: &str = "LATIN1 LATIN2 LATIN3 LATIN4 LATIN5 LATIN6 LATIN7 LATIN8 LATIN9 LATIN10 \
    ISO_8859_5 ISO_8859_6 ISO_8859_7 ISO_8859_8 WIN866 WIN874 WIN1250 WIN1251 WIN1252 WIN1253 WIN1254 \
    WIN1255 WIN1256 WIN1257 WIN1258 KOI8R KOI8U EUC_CN EUC_JP EUC_KR";
const CLIENT_ENCODINGS: &str = "GBK SJIS UHC";

/// Every character beyond ASCII that the server can convert to an encoding.
const REPERTOIRE: &str = "
    CREATE FUNCTION repertoire(encoding name) RETURNS text LANGUAGE plpgsql AS $$
    DECLARE found text := '';
    BEGIN
        FOR code IN 128 .. CASE pg_encoding_max_length(pg_char_to_encoding(encoding)) WHEN 1 THEN 9700 ELSE 65535 END LOOP
            BEGIN
                PERFORM convert_to(chr(code), encoding);
                found := found || chr(code);
            EXCEPTION WHEN data_exception OR program_limit_exceeded THEN
            END;
        END LOOP;
        RETURN found;
    END $$";

/// Creates a database with a published table, and returns a UTF-8 connection to it.
fn database(primary: &Cluster, name: &str, encoding: &str) -> Client {
    primary.sql(&format!(
        "CREATE DATABASE {name} TEMPLATE template0 LOCALE 'C' ENCODING '{encoding}'"
    ));
    let login = primary
        .login()
        .database(name)
        .parameter("client_encoding", "UTF8");
    let mut client = login.connect();
    client.sql("CREATE TABLE notes (note text); CREATE PUBLICATION p FOR ALL TABLES");
    client
}

fn pgoutput(database: &str, client_encoding: &str) -> Format {
    Format::pgoutput("p")
        .database(database)
        .parameter("client_encoding", client_encoding)
}

/// The first line of JSON that holds `text`.
fn json_line(primary: &Cluster, waltee: &Waltee, database: &str, slot: &str, text: &str) -> String {
    let units = Format::new("waltee")
        .database(database)
        .read(waltee, slot, Lsn(0))
        .until(primary.flush());
    let mut lines = units
        .iter()
        .map(|unit| String::from_utf8(unit.messages[0].data.to_vec()).unwrap());
    lines.find(|line| line.contains(text)).unwrap()
}

#[test]
fn every_character_of_every_encoding_reaches_a_client_as_native_sends_it() {
    let primary = Cluster::start();
    let mut client = database(&primary, "courts", "UTF8");
    client.sql(REPERTOIRE);
    let waltee = Waltee::start(&primary);
    let mut twins = Twins::new(&primary, &waltee, pgoutput("courts", "UTF8"));
    for encoding in SERVER_ENCODINGS
        .split(' ')
        .chain(CLIENT_ENCODINGS.split(' '))
    {
        println!("{encoding}");
        twins.format = pgoutput("courts", encoding);
        client.sql(&format!(
            "INSERT INTO notes VALUES (repertoire('{encoding}'))"
        ));
        assert!(twins.assert_same()[1].data.len() > 80);
    }

    twins.format = pgoutput("courts", "LATIN1");
    client.sql("INSERT INTO notes VALUES ('5 €')");
    let native = twins.format.refusal(&primary, &twins.native_slot);
    let ours = twins.format.refusal(&waltee, &twins.slot);
    assert_eq!(ours.code, native.code);
    assert!(
        ours.message.starts_with(&native.message) && ours.message.contains("public.notes"),
        "{ours}"
    );

    let error = pgoutput("courts", "BIG5").refusal(&waltee, &twins.slot);
    assert!(error.message.contains("BIG5"), "{error}");
}

#[test]
fn names_and_values_of_a_database_in_another_encoding() {
    for major in server_majors() {
        for (name, encoding, word) in [
            ("west", "WIN1252", "dépôt€"),
            ("east", "EUC_JP", "裁判ｼｮ丂"),
        ] {
            let primary = Cluster::builder().major(major).start();
            let mut client = database(&primary, name, encoding);
            let waltee = Waltee::start(&primary);
            let formats = [
                pgoutput(name, "UTF8").option("messages", "on"),
                pgoutput(name, encoding),
                Format::test_decoding().database(name),
            ];
            let mut twins = formats.map(|format| Twins::new(&primary, &waltee, format));
            Format::new("waltee")
                .database(name)
                .create_slot(&waltee, name);
            client.sql(&format!(
                "CREATE TYPE {word}s AS ENUM ('{word}'); CREATE TABLE {word} ({word} {word}s, list text[]);
                 INSERT INTO {word} VALUES ('{word}', '{{{word}}}');
                 SELECT pg_logical_emit_message(true, '{word}', '{word}')"
            ));
            for twins in &mut twins {
                twins.assert_same();
            }
            let line = json_line(&primary, &waltee, name, name, "insert");
            let end =
                format!(r#""table":"{word}","new":{{"{word}":"{word}","list":"{{{word}}}"}}}}"#);
            assert!(line.ends_with(&end), "{line}");
        }
    }
}

#[test]
fn bytes_in_sql_ascii_are_never_guessed_at() {
    let primary = Cluster::start();
    let mut client = database(&primary, "legacy", "SQL_ASCII");
    let waltee = Waltee::start(&primary);
    let [mut utf8, mut latin1] = ["UTF8", "LATIN1"]
        .map(|encoding| Twins::new(&primary, &waltee, pgoutput("legacy", encoding)));
    Format::new("waltee")
        .database("legacy")
        .create_slot(&waltee, "json");
    client.sql("INSERT INTO notes VALUES ('§ 1')");
    utf8.assert_same();
    client.sql(r"INSERT INTO notes VALUES (E'\xe9t\xe9')");
    latin1.assert_same();

    let native = utf8.format.refusal(&primary, &utf8.native_slot);
    let ours = utf8.format.refusal(&waltee, &utf8.slot);
    assert_eq!(ours.code, native.code);
    assert!(ours.message.starts_with(&native.message), "{ours}");
    json_line(
        &primary,
        &waltee,
        "legacy",
        "json",
        r#""new":{"note":"§ 1"}"#,
    );
    json_line(
        &primary,
        &waltee,
        "legacy",
        "json",
        r#""new":{"note":{"hex":"e974e9"}}"#,
    );
}
