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
