//! Reaching the primary: connection strings, passwords, TLS and outages.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

use crate::support::*;

const PASSWORD: &str = "s3cret 'a:b/c@d";

/// Adds the least role that waltee needs, which logs in by `method` on connections of `kind`.
fn add_replicator(primary: &Cluster, kind: &str, method: &str) {
    let hash = if method == "md5" {
        "md5"
    } else {
        "scram-sha-256"
    };
    primary.sql(&format!(
        "SET password_encryption = '{hash}';
         DROP ROLE IF EXISTS replicator;
         CREATE ROLE replicator LOGIN REPLICATION PASSWORD $${PASSWORD}$$;
         GRANT EXECUTE ON FUNCTION pg_read_binary_file(text, bigint, bigint, boolean) TO replicator"
    ));
    primary.hba(&format!(
        "{kind} all,replication replicator all {method}\nhost all,replication replicator all reject"
    ));
}

fn conninfo(primary: &Cluster, more: &str) -> String {
    format!(
        "host=127.0.0.1 port={} user=replicator {more}",
        primary.port()
    )
}

/// Asserts that both kinds of connection work: the stream, and the one that reads the catalog.
#[track_caller]
fn assert_connects(primary: &Cluster, waltee: WalteeBuilder) {
    let mut waltee = waltee.start();
    primary.wait_until_acknowledged();
    waltee.logical().create_slot("reader", "test_decoding");
    waltee.stop();
    assert!(!waltee.log().contains("s3cret"), "{}", waltee.log());
    primary.wait_for_value("SELECT count(*) FROM pg_stat_replication", "0");
}

#[track_caller]
fn assert_refused(waltee: WalteeBuilder, expected: &str) {
    let refusal = waltee.stopped().refusal();
    assert!(refusal.contains(expected), "{refusal}");
    assert!(!refusal.contains("s3cret"), "{refusal}");
}

fn write(dir: &Path, name: &str, content: &str, mode: u32) -> PathBuf {
    let path = dir.join(name);
    fs::write(&path, content).unwrap();
    fs::set_permissions(&path, fs::Permissions::from_mode(mode)).unwrap();
    path
}

#[test]
fn a_password_may_come_from_the_string_a_uri_the_environment_or_a_file() {
    let primary = Cluster::start();
    add_replicator(&primary, "host", "scram-sha-256");
    let (port, home) = (primary.port(), scratch());
    let with = |conninfo: String| {
        let waltee = Waltee::builder(&primary).env("HOME", home.path());
        waltee.set("primary", conninfo)
    };
    let bare = || with(conninfo(&primary, ""));
    assert_refused(bare(), "wants a password for \"replicator\"");
    assert_refused(
        bare().env("PGPASSWORD", "s3cret"),
        "password authentication failed",
    );

    let quoted = r"password='s3cret \'a:b/c@d'";
    assert_connects(&primary, with(conninfo(&primary, quoted)).flags());
    let uri = format!("postgresql://replicator:s3cret%20'a:b%2Fc%40d@127.0.0.1:{port}/postgres");
    assert_connects(&primary, with(uri));
    let variables = with(String::new())
        .env("PGHOST", "127.0.0.1")
        .env("PGPORT", port.to_string())
        .env("PGUSER", "replicator")
        .env("PGPASSWORD", PASSWORD);
    assert_connects(&primary, variables);

    let line = format!(r"127.0.0.1:{port}:replication:replicator:s3cret 'a\:b/c@d");
    write(home.path(), ".pgpass", &line, 0o644);
    assert_refused(bare(), "mode 0600");
    write(home.path(), ".pgpass", &line, 0o600);
    assert_connects(&primary, bare());
}

#[test]
fn older_password_methods_work() {
    for method in ["md5", "password"] {
        let primary = Cluster::builder().major(OLDEST).start();
        add_replicator(&primary, "host", method);
        let waltee = Waltee::builder(&primary).set("primary", conninfo(&primary, ""));
        assert_connects(&primary, waltee.env("PGPASSWORD", PASSWORD));
    }
}

#[test]
fn a_unix_socket_works() {
    let mut primary = Cluster::start();
    let sockets = primary.directory("sockets").display().to_string();
    primary.set("unix_socket_directories", &sockets);
    primary.restart();
    let conninfo = format!("host={sockets} port={} user=postgres", primary.port());
    assert_connects(&primary, Waltee::builder(&primary).set("primary", conninfo));
}

fn parameters(common_name: &str, hosts: &[&str]) -> CertificateParams {
    let hosts: Vec<_> = hosts.iter().map(|host| host.to_string()).collect();
    let mut parameters = CertificateParams::new(hosts).unwrap();
    (parameters.distinguished_name).push(DnType::CommonName, common_name);
    parameters
}

fn authority(name: &str) -> CertifiedIssuer<'static, KeyPair> {
    let mut parameters = parameters(name, &[]);
    parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    CertifiedIssuer::self_signed(parameters, KeyPair::generate().unwrap()).unwrap()
}

/// A certificate and its key.
fn issue(authority: &CertifiedIssuer<KeyPair>, parameters: CertificateParams) -> [String; 2] {
    let key = KeyPair::generate().unwrap();
    let certificate = parameters.signed_by(&key, authority).unwrap();
    [certificate.pem(), key.serialize_pem()]
}

fn serve_tls(primary: &Cluster, [certificate, key]: [String; 2]) {
    primary.write_file("server.crt", certificate);
    primary.write_file("server.key", key);
    primary.set("ssl", "on");
}

#[test]
fn each_sslmode_checks_what_it_promises() {
    let primary = Cluster::start();
    add_replicator(&primary, "hostssl", "scram-sha-256");
    let (county, files) = (authority("County"), scratch());
    let root = write(files.path(), "root.crt", &county.pem(), 0o644);
    let other = write(files.path(), "other.crt", &authority("State").pem(), 0o644);
    let with = |options: &str, root: &Path| {
        Waltee::builder(&primary)
            .set("primary", conninfo(&primary, options))
            .env("HOME", files.path())
            .env("PGPASSWORD", PASSWORD)
            .env("PGSSLROOTCERT", root)
    };
    let none = Path::new("");
    assert_refused(with("sslmode=require", none), "the server has no TLS");

    serve_tls(
        &primary,
        issue(&county, parameters("db", &["dane.example"])),
    );
    let named = "host=dane.example hostaddr=127.0.0.1 sslmode=verify-full channel_binding=require";
    assert_connects(&primary, with(named, &root));
    assert_connects(&primary, with("sslmode=verify-ca", &root));
    assert_connects(&primary, with("sslmode=allow", none));
    assert_connects(&primary, with("", none));
    assert_refused(with("sslmode=disable", none), "pg_hba.conf");
    assert_refused(with("sslmode=verify-full", &root), "not valid for name");
    let unknown_issuer = "unable to get local issuer certificate";
    assert_refused(with("sslmode=verify-ca", &other), unknown_issuer);
    assert_refused(with("sslmode=require", &other), unknown_issuer);
    assert_refused(with("sslmode=verify-ca", none), "set sslrootcert");

    // As in PostgreSQL's manual: self-signed, and with the host as its common name.
    let own = authority("dane.example");
    serve_tls(&primary, [own.pem(), own.key().serialize_pem()]);
    let pinned = write(files.path(), "pinned.crt", &own.pem(), 0o644);
    assert_connects(&primary, with(named, &pinned));
    assert_refused(with("sslmode=verify-full", &pinned), "TLS failed");
}

#[test]
fn a_client_certificate_logs_in() {
    let primary = Cluster::start();
    let (county, files) = (authority("County"), scratch());
    primary.write_file("root.crt", county.pem());
    primary.set("ssl_ca_file", "root.crt");
    serve_tls(&primary, issue(&county, parameters("db", &["127.0.0.1"])));
    add_replicator(&primary, "hostssl", "cert");
    let [certificate, key] = issue(&county, parameters("replicator", &[]));
    let waltee = || {
        let waltee = Waltee::builder(&primary).env("HOME", files.path());
        waltee.set("primary", conninfo(&primary, "sslmode=require"))
    };
    assert_refused(waltee(), "requires a valid client certificate");
    let waltee = waltee()
        .env("PGSSLCERT", write(files.path(), "crt", &certificate, 0o644))
        .env("PGSSLKEY", write(files.path(), "key", &key, 0o600));
    assert_connects(&primary, waltee);
}

/// Returns a list in PEM that revokes the certificate with this serial number.
fn revocation_list(authority: &CertifiedIssuer<KeyPair>, serial: u64) -> String {
    let revoked = rcgen::RevokedCertParams {
        serial_number: serial.into(),
        revocation_time: rcgen::date_time_ymd(2020, 1, 1),
        reason_code: None,
        invalidity_date: None,
    };
    let list = rcgen::CertificateRevocationListParams {
        this_update: rcgen::date_time_ymd(2020, 1, 1),
        next_update: rcgen::date_time_ymd(2999, 1, 1),
        crl_number: 1.into(),
        issuing_distribution_point: None,
        revoked_certs: vec![revoked],
        key_identifier_method: rcgen::KeyIdMethod::Sha256,
    };
    list.signed_by(authority).unwrap().pem().unwrap()
}

#[test]
fn tls_is_used_and_refused_as_by_libpq() {
    let primary = Cluster::builder().major(NEWEST).start();
    let (county, home) = (authority("County"), scratch());
    let mut server = parameters("127.0.0.1", &["*.dane.example"]);
    server.serial_number = Some(7.into());
    primary.write_file("root.crt", county.pem());
    primary.set("ssl_ca_file", "root.crt");
    serve_tls(&primary, issue(&county, server));

    let [certificate, key] = issue(&county, parameters("postgres", &[]));
    let parsed = openssl::pkey::PKey::private_key_from_pem(key.as_bytes()).unwrap();
    let cipher = openssl::symm::Cipher::aes_128_cbc();
    let locked = parsed.private_key_to_pem_pkcs8_passphrase(cipher, b"s3cret");
    let issuer = openssl::x509::X509::from_pem(county.pem().as_bytes()).unwrap();
    fs::create_dir(home.path().join("lists")).unwrap();
    let hashed = format!("lists/{:08x}.r0", issuer.subject_name_hash());
    for (name, content, mode) in [
        ("root", format!("\u{feff}{}", county.pem()), 0o644),
        ("other", authority("State").pem(), 0o644),
        ("revoked", revocation_list(&county, 7), 0o644),
        (&hashed, revocation_list(&county, 7), 0o644),
        ("clean", revocation_list(&county, 8), 0o644),
        ("crt", certificate, 0o644),
        ("open", key, 0o644),
        ("locked", String::from_utf8(locked.unwrap()).unwrap(), 0o600),
    ] {
        write(home.path(), name, &content, mode);
    }

    let (encrypted, plain, refused) = (Some(true), Some(false), None);
    let full = "sslmode=verify-full sslrootcert=root hostaddr=127.0.0.1";
    for (options, variable, expected) in [
        ("sslrootcert=missing sslcert=missing", "", encrypted),
        ("sslrootcert=other", "", plain),
        ("sslrootcert=other", "PGREQUIRESSL=1", refused),
        ("sslrootcert=other requiressl=1", "", refused),
        ("sslrootcert=root sslcrl=revoked", "", plain),
        (full, "", encrypted),
        (full, "PGSSLCRL=clean", encrypted),
        (full, "PGSSLCRL=missing", encrypted),
        (full, "PGSSLCRL=revoked", refused),
        (full, "PGSSLCRLDIR=lists", refused),
        (&format!("{full} host=DB.dane.example"), "", encrypted),
        (&format!("{full} host=a.db.dane.example"), "", refused),
        (&format!("{full} host=dane.example"), "", refused),
        (full, "PGSSLNEGOTIATION=direct", encrypted),
        ("", "PGSSLNEGOTIATION=direct", refused),
        (full, "PGSSLMAXPROTOCOLVERSION=TLSv1.2", encrypted),
        (full, "PGSSLMAXPROTOCOLVERSION=TLSv1.1", refused),
        (
            "sslcert=crt sslkey=locked sslpassword=s3cret",
            "",
            encrypted,
        ),
        ("sslcert=crt sslkey=locked sslpassword=wrong", "", plain),
        ("sslcert=crt sslkey=open sslmode=require", "", refused),
        ("sslcert=crt sslkey=open sslcertmode=disable", "", encrypted),
    ] {
        let conninfo = format!("{} {options}", primary.conninfo());
        let output = |command: &mut std::process::Command| {
            command.current_dir(home.path()).env("HOME", home.path());
            command.envs(variable.split_once('=')).output().unwrap()
        };
        let query = "SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()";
        let libpq = output(primary.psql().args(["-c", query, &conninfo]));
        let libpq = libpq.status.success().then_some(libpq.stdout == b"t\n");
        assert_eq!(libpq, expected, "libpq with {options} {variable}");

        let listen = format!("127.0.0.1:{}", Port::reserve().unwrap().number);
        let check = ["check", "--data-dir=data", "--listen", &listen, "--primary"];
        let ours = output(waltee_command().args(check).arg(&conninfo));
        let log = String::from_utf8_lossy(&ours.stderr);
        let found = ours
            .status
            .success()
            .then(|| !log.contains("is in plain text"));
        assert_eq!(found, expected, "{options} {variable}: {ours:?}");
    }
}

#[test]
fn a_fall_back_to_plain_text_is_logged_once() {
    let primary = Cluster::start();
    let mut waltee = Waltee::start(&primary);
    waltee.logical().create_slot("reader", "test_decoding");
    let log = waltee.log();
    assert_eq!(log.matches("the server has no TLS").count(), 1, "{log}");

    // After a restart the only connection is the one that the start was checked with.
    waltee.restart();
    waltee.wait_for_log("the server has no TLS");
}

#[test]
fn a_cut_connection_and_a_dropped_slot_heal_by_themselves() {
    let primary = Cluster::with_small_segments().setting("wal_keep_size", "1GB");
    let primary = primary.start();
    let mut waltee = Waltee::start(&primary);
    for _ in 0..3 {
        primary.wait_until_acknowledged();
        primary.sql("SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_replication");
        primary.write_filings(1);
    }
    waltee.stop();
    primary.wait_for_value("SELECT active FROM pg_replication_slots", "f");
    primary.sql("SELECT pg_drop_replication_slot('waltee')");
    primary.write_filings(2);
    waltee.start_again();
    primary.wait_until_acknowledged();
    waltee.assert_spool_matches(&primary);
}

#[test]
fn a_link_that_falls_silent_is_given_up() {
    let primary = Cluster::start();
    let waltee = Waltee::start(&primary);
    primary.wait_until_acknowledged();
    let walsender = Pid::from_raw(primary.walsenders()[0].parse().unwrap());
    kill(walsender, Signal::SIGSTOP).unwrap();
    waltee.wait_for_log("no answer in 30 s");
    kill(walsender, Signal::SIGCONT).unwrap();
    primary.wait_until_acknowledged();
    assert_ne!(primary.walsenders(), [walsender.to_string()]);
}

#[test]
fn a_gap_is_refused_until_the_missing_wal_is_put_back() {
    let primary = Cluster::with_small_segments().start();
    let mut waltee = Waltee::start(&primary);
    let mut twins = Twins::new(&primary, &waltee, Format::test_decoding());
    primary.wait_until_acknowledged();
    waltee.stop();
    primary.write_filings(4);
    let name = primary.value("SELECT pg_walfile_name(pg_current_wal_lsn() - 2097152)");
    let path = primary.data().join("pg_wal").join(&name);
    let archived = fs::read(&path).unwrap();
    fs::remove_file(path).unwrap();

    waltee.start_again();
    let complaint = waltee.wait_for_log("refuses a gap");
    assert!(complaint.contains(&name), "{complaint}");
    let newest = waltee.segments().pop().unwrap();
    assert!(newest.file_name().unwrap() < name.as_str());
    primary.write_file(&format!("pg_wal/{name}"), archived);
    twins.assert_same();
}

#[test]
fn a_source_that_is_down_or_wrong_affects_no_other() {
    let primaries = [Cluster::start(), Cluster::start(), Cluster::start()];
    let ports = [(); 3].map(|()| Port::reserve().unwrap());
    let home = scratch();
    let start = |primaries: [String; 3]| {
        let mut config = "data_dir = 'data'\n".to_owned();
        for (index, (primary, port)) in primaries.iter().zip(&ports).enumerate() {
            let listen = format!("listen = '127.0.0.1:{}'", port.number);
            config += &format!("[sources.county{index}]\nprimary = '{primary}'\n{listen}\n");
        }
        let path = write(home.path(), "waltee.toml", &config, 0o600);
        Process::spawn(waltee_command().args(["run", "--config"]).arg(path))
    };
    let mut waltee = start(primaries.each_ref().map(Cluster::conninfo));
    for primary in &primaries {
        primary.wait_until_acknowledged();
    }
    waltee.signal(Signal::SIGINT);
    waltee.success();

    let [healthy, mut down, _] = primaries;
    let stranger = Cluster::builder().fresh().start();
    down.stop();
    let mut waltee = start([&healthy, &down, &stranger].map(Cluster::conninfo));
    let complaint = waltee.wait_for_log("belongs to cluster");
    assert!(complaint.contains("county2"), "{complaint}");
    let complaint = waltee.wait_for_log("cannot connect");
    assert!(complaint.contains("county1"), "{complaint}");
    healthy.wait_until_acknowledged();
    down.start_again();
    down.wait_until_acknowledged();
    assert!(waltee.is_running());
}
