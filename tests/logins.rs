//! Who gets in: the primary's roles and passwords, TLS, and the allow list.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use crate::support::*;

const PASSWORD: &str = "§ 19.35 inspection";

fn guarded(primary: &Cluster) -> WalteeBuilder {
    primary.sql(&format!(
        "CREATE ROLE reader LOGIN REPLICATION PASSWORD '{PASSWORD}'"
    ));
    Waltee::builder(primary).set("trust_loopback", false)
}

fn reader(waltee: &Waltee) -> Login {
    waltee.login().logical().user("reader").password(PASSWORD)
}

/// Waits until a login ends with this SQLSTATE, or with "ok".
#[track_caller]
fn wait_for_outcome(login: &Login, expected: &str) {
    wait_until(&format!("a login to end in {expected}"), || {
        login
            .try_connect()
            .map_or_else(|error| error.code, |_| "ok".into())
            == expected
    });
}

#[test]
fn logins_follow_the_primarys_roles_as_they_change() {
    for major in majors() {
        let mut primary = Cluster::builder().major(major).start();
        let mut waltee = guarded(&primary).start();
        let login = reader(&waltee);
        wait_for_outcome(&login, "ok");
        let restore = format!("ALTER ROLE reader PASSWORD '{PASSWORD}'");
        let as_md5 = format!("SET password_encryption = md5; {restore}");
        // No outcome is that of the step before, so each shows that its change took effect.
        for (change, outcome) in [
            ("ALTER ROLE reader PASSWORD 'another'", "28P01"),
            (&restore, "ok"),
            ("ALTER ROLE reader NOLOGIN", "28000"),
            ("ALTER ROLE reader LOGIN NOREPLICATION", "42501"),
            ("ALTER ROLE reader SUPERUSER", "ok"),
            (
                "ALTER ROLE reader NOSUPERUSER REPLICATION VALID UNTIL '2001-01-01'",
                "28P01",
            ),
            ("ALTER ROLE reader VALID UNTIL 'infinity'", "ok"),
            ("REVOKE CONNECT ON DATABASE postgres FROM PUBLIC", "42501"),
            (
                "CREATE ROLE staff; CREATE ROLE clerks IN ROLE staff ROLE reader;
                 GRANT CONNECT ON DATABASE postgres TO staff",
                "ok",
            ),
            ("REVOKE staff FROM clerks", "42501"),
            ("GRANT CONNECT ON DATABASE postgres TO reader", "ok"),
            ("ALTER ROLE reader PASSWORD NULL", "28P01"),
            (&restore, "ok"),
            (&as_md5, "28P01"),
            (&restore, "ok"),
        ] {
            primary.sql(change);
            wait_for_outcome(&login, outcome);
        }
        wait_for_outcome(&login.clone().database("missing"), "3D000");
        wait_for_outcome(&login.clone().database("template0"), "55000");
        let log = waltee.log();
        assert!(
            log.contains("MD5 hash") && !log.contains(PASSWORD) && !log.contains("SCRAM-SHA-256$")
        );

        primary.stop();
        waltee.restart();
        wait_for_outcome(&login, "ok");
    }
}

#[test]
fn a_restart_does_not_bring_back_an_old_password() {
    let mut primary = Cluster::start();
    let mut waltee = guarded(&primary).start();
    let (old, new) = (reader(&waltee), reader(&waltee).password("another"));
    wait_for_outcome(&old, "ok");
    // The decoder needs a while for this, and makes no checkpoint before it is killed.
    primary.sql("CREATE TABLE filing AS SELECT generate_series(1, 150000) AS id");
    primary.sql("ALTER ROLE reader PASSWORD 'another'");
    wait_for_outcome(&new, "ok");
    waltee.kill();
    primary.stop();
    waltee.start_again();
    assert_eq!(old.try_connect().unwrap_err().code, "28P01");
    wait_for_outcome(&new, "ok");
}

#[test]
fn a_stranger_cannot_tell_which_roles_exist() {
    let primary = Cluster::start();
    primary.sql("CREATE ROLE barred NOLOGIN PASSWORD 'x'; CREATE ROLE unset LOGIN REPLICATION");
    let mut waltee = guarded(&primary).start();
    wait_for_outcome(&reader(&waltee), "ok");
    for user in ["reader", "barred", "unset", "missing"] {
        let login = waltee
            .login()
            .logical()
            .database("missing")
            .user(user)
            .password("guess");
        let refusal = login.try_connect().unwrap_err();
        assert_eq!(refusal.code, "28P01");
        assert_eq!(
            refusal.message,
            format!("password authentication failed for user \"{user}\"")
        );
    }

    let salt = |waltee: &Waltee, user: &str| {
        let mut socket = Raw::connect(waltee);
        socket.startup(3 << 16, &format!("user\0{user}\0replication\0true\0"));
        socket.receive();
        socket.send(b'p', b"SCRAM-SHA-256\0\0\0\0\x09n,,n=,r=x");
        let challenge = String::from_utf8(socket.receive().1).unwrap();
        challenge.split_once(",s=").unwrap().1.to_owned()
    };
    let decoy = salt(&waltee, "missing");
    assert_eq!(decoy.len(), salt(&waltee, "reader").len());
    assert_ne!(decoy, salt(&waltee, "absent"));
    waltee.restart();
    assert_eq!(decoy, salt(&waltee, "missing"));
}

#[test]
fn trusting_loopback_waives_only_the_password() {
    let primary = Cluster::start();
    primary.sql("CREATE ROLE clerk LOGIN");
    let waltee = Waltee::start(&primary);
    for (user, outcome) in [("postgres", "ok"), ("clerk", "42501"), ("missing", "28000")] {
        wait_for_outcome(&waltee.login().logical().user(user), outcome);
    }
}

#[test]
fn psql_logs_in_over_tls_with_channel_binding() {
    let (primary, dir) = (Cluster::start(), scratch());
    let issued = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    let write = |name: &str, pem: String| {
        fs::write(dir.path().join(name), pem).unwrap();
        dir.path().join(name).display().to_string()
    };
    let cert = write("server.crt", issued.cert.pem());
    let key = write("server.key", issued.signing_key.serialize_pem());
    let other_key = write(
        "other.key",
        rcgen::KeyPair::generate().unwrap().serialize_pem(),
    );

    let mut waltee = guarded(&primary).set("tls_cert", &*cert).stopped();
    for (wrong, reason) in [
        (&other_key, "does not fit"),
        (&cert, "holds no private key"),
    ] {
        waltee.set("tls_key", &**wrong);
        let refusal = waltee.refusal();
        assert!(refusal.contains(reason), "{refusal}");
    }
    waltee.set("tls_key", key);
    waltee.start_again();
    wait_for_outcome(&reader(&waltee), "ok");

    for extra in ["", "sslnegotiation=direct", "max_protocol_version=latest"] {
        let conninfo = format!(
            "user=reader replication=database sslmode=verify-full sslrootcert={cert} channel_binding=require {extra}"
        );
        let mut psql = primary.program_for(&waltee, "psql");
        psql.env("PGPASSWORD", PASSWORD).args(["-XAt", &conninfo]);
        assert_eq!(
            run(psql.args(["-c", "SHOW session_authorization"])).trim(),
            "reader"
        );
    }

    // More than a socket holds, so that writes are cut short and taken up again.
    primary.write_filings(10);
    let conninfo = "--dbname=user=reader sslmode=require";
    let mut backup = primary.program_for(&waltee, "pg_basebackup");
    backup
        .env("PGPASSWORD", PASSWORD)
        .args([conninfo, "--checkpoint=fast", "--no-sync", "-D"]);
    run(backup.arg(dir.path().join("backup")));
    run(primary
        .program("pg_verifybackup")
        .arg(dir.path().join("backup")));
}

#[test]
fn only_allowed_networks_get_in_and_none_in_the_clear_by_accident() {
    let primary = Cluster::start();
    let mut waltee = guarded(&primary).set("allow", vec!["192.0.2.0/24"]).start();
    let refusal = reader(&waltee).try_connect().unwrap_err();
    assert!(
        refusal
            .message
            .contains("127.0.0.1 is not in this source's allow list"),
        "{refusal}"
    );
    waltee.set("allow", vec!["192.0.2.0/24", "127.0.0.0/8"]);
    waltee.restart();
    wait_for_outcome(&reader(&waltee), "ok");

    waltee.stop();
    waltee.set("listen", format!("0.0.0.0:{}", waltee.port()));
    let refusal = waltee.refusal();
    assert!(
        refusal.contains("without TLS") && refusal.contains("allow_plaintext"),
        "{refusal}"
    );
}

#[test]
fn without_a_catalog_waltees_own_role_still_gets_wal() {
    let primary = Cluster::start();
    primary.sql("CREATE ROLE relay LOGIN REPLICATION PASSWORD 'upstream'");
    let grant = "EXECUTE ON FUNCTION pg_read_binary_file(text, bigint, bigint, boolean)";
    primary.sql(&format!("GRANT {grant} TO relay"));
    let conninfo = format!("{} user=relay password=upstream", primary.conninfo());
    let mut waltee = guarded(&primary).set("primary", conninfo).start();
    wait_for_outcome(&reader(&waltee), "ok");
    waltee.stop();
    for checkpoint in fs::read_dir(waltee.source_dir().join("checkpoints")).unwrap() {
        fs::write(checkpoint.unwrap().path(), "damaged").unwrap();
    }
    waltee.start_again();

    let own = waltee.login().user("relay").password("upstream");
    let mut client = own.clone().physical().connect();
    let start = client
        .sql("IDENTIFY_SYSTEM")
        .get("xlogpos")
        .unwrap()
        .to_owned();
    let mut stream = client.stream(&format!("START_REPLICATION {start}"));
    primary.sql("CREATE TABLE filing ()");
    assert_eq!(stream.data().0, Lsn::parse(&start));

    assert_eq!(
        own.clone()
            .physical()
            .password("guess")
            .try_connect()
            .unwrap_err()
            .code,
        "28P01"
    );
    let refusal = reader(&waltee).try_connect().unwrap_err();
    assert!(
        refusal
            .message
            .contains("only the role in waltee's own primary setting"),
        "{refusal}"
    );
    let refusal = own.logical().try_connect().unwrap_err();
    assert!(refusal.message.contains("is damaged"), "{refusal}");
}

#[test]
fn a_stopped_decoder_brings_back_no_password_of_waltees_own_role() {
    let (mut primary, dir) = (Cluster::start(), scratch());
    primary.sql("CREATE ROLE relay LOGIN SUPERUSER PASSWORD 'first'");
    primary.hba("host all,replication relay all scram-sha-256");
    let passfile = dir.path().join("passfile");
    let store = |password: &str| {
        fs::write(&passfile, format!("*:*:*:relay:{password}")).unwrap();
        fs::set_permissions(&passfile, fs::Permissions::from_mode(0o600)).unwrap();
    };
    store("first");
    let conninfo = format!("{} user=relay", primary.conninfo());
    let waltee = guarded(&primary).set("primary", conninfo);
    let mut waltee = waltee.env("PGPASSFILE", &passfile).start();
    let own = waltee.login().physical().user("relay");
    let login = |password| own.clone().password(password);
    let refused = |password| assert_eq!(login(password).try_connect().unwrap_err().code, "28P01");
    wait_for_outcome(&reader(&waltee), "ok");

    // The decoder sees this rotation, and nobody tells waltee's file.
    primary.sql("ALTER ROLE relay PASSWORD 'second'");
    wait_for_outcome(&login("second"), "ok");
    let spill = waltee.source_dir().join("spill");
    fs::remove_dir_all(&spill).unwrap();
    fs::write(spill, "").unwrap();
    primary.sql(
        "CREATE TABLE big AS SELECT repeat(md5(n::text), 50) FROM generate_series(1, 30000) n",
    );
    wait_for_fault(&waltee, "decoder_stopped", "");
    primary.stop();
    refused("first");
    login("second").connect();

    // It misses the next two, of which the file gets only one.
    primary.start_again();
    primary.sql("ALTER ROLE relay PASSWORD 'third'");
    store("third");
    login("third").connect();
    refused("second");
    primary.sql("ALTER ROLE relay PASSWORD 'fourth'");
    wait_for_outcome(&login("third"), "28P01");
    refused("second");
    refused("first");

    // The roles that a restart finds are older than the file, and the primary cannot say so.
    store("fourth");
    waltee.stop();
    primary.stop();
    waltee.start_again();
    wait_for_fault(&waltee, "decoder_stopped", "");
    login("fourth").connect();
    refused("second");
}

#[test]
fn every_file_is_private_to_its_owner() {
    fn check(path: &Path) -> usize {
        let Ok(metadata) = fs::metadata(path) else {
            return 0;
        };
        assert_eq!(
            metadata.permissions().mode() & 0o077,
            0,
            "{}",
            path.display()
        );
        let entries = fs::read_dir(path).into_iter().flatten();
        1 + entries
            .map(|entry| check(&entry.unwrap().path()))
            .sum::<usize>()
    }
    let primary = Cluster::start();
    let waltee = Waltee::start(&primary);
    waltee.logical().create_slot("audit", "pgoutput");
    assert!(check(&waltee.data_dir()) > 10);
}
