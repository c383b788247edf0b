//! The port's limits, and input that breaks the protocol.

use crate::support::*;

const VERSION: u32 = 3 << 16;
const POSTGRES: &str = "user\0postgres\0replication\0database\0";

#[test]
fn a_bad_opening_is_refused_with_its_reason() {
    let primary = Cluster::start();
    let waltee = Waltee::builder(&primary)
        .set("trust_loopback", false)
        .start();
    let refusal = |open: &dyn Fn(&mut Raw)| {
        let mut socket = Raw::connect(&waltee);
        open(&mut socket);
        socket.refusal().message
    };
    let after_startup = |bytes: &[u8]| {
        refusal(&|socket| {
            socket.startup(VERSION, POSTGRES);
            socket.write(bytes);
        })
    };
    let insistent = |socket: &mut Raw| {
        for request in [b"\0\0\0\x08\x04\xd2\x16\x30", b"\0\0\0\x08\x04\xd2\x16\x2f"] {
            socket.write(request);
            assert_eq!(socket.read(1), b"N");
        }
        socket.write(b"\0\0\0\x08\x04\xd2\x16\x2f");
    };
    for (message, reason) in [
        (
            refusal(&|it| it.write(b"GET / HTTP/1.1\r\n\r\n")),
            "over the limit of 10000 bytes",
        ),
        (refusal(&|it| it.write(&[0; 4])), "invalid startup packet"),
        (
            refusal(&|it| it.startup(2 << 16, POSTGRES)),
            "unsupported frontend protocol 2.0",
        ),
        (
            refusal(&|it| it.startup(VERSION, "user\0postgres\0replication")),
            "invalid startup packet",
        ),
        (refusal(&|it| it.startup(VERSION, "")), "names no user"),
        (refusal(&insistent), "invalid request for encryption"),
        (
            after_startup(b"p\0\x01\0\0"),
            "over the limit of 10000 bytes",
        ),
        (after_startup(b"p\0\0\0\x05x"), "invalid SCRAM message"),
        (
            after_startup(b"Q\0\0\0\x14IDENTIFY_SYSTEM\0"),
            "unexpected message type \"Q\"",
        ),
    ] {
        assert!(message.contains(reason), "{message}");
    }
}

#[test]
fn a_session_is_held_to_its_limits() {
    let primary = Cluster::start();
    let waltee = Waltee::start(&primary);
    let padded = |size: usize| format!("IDENTIFY_SYSTEM{}", " ".repeat(size - 16));
    let mut client = waltee.logical();
    client.sql(&padded(1 << 20));
    assert_eq!(
        client
            .error(&format!("BASE_BACKUP {}", "(".repeat(500_000)))
            .code,
        "42601"
    );
    let long = format!("CREATE_REPLICATION_SLOT {} PHYSICAL", "a".repeat(64));
    assert_eq!(client.error(&long).code, "42622");
    let settings: String = (0..200).map(|n| format!("SET custom.s{n} = 1;")).collect();
    assert_eq!(client.error(&settings).code, "54000");

    assert_eq!(client.error(&"show TimeZone;".repeat(1001)).code, "54000");

    let create = |n| format!("CREATE_REPLICATION_SLOT s{n} TEMPORARY PHYSICAL");
    (0..1000).for_each(|n| drop(client.sql(&create(n))));
    assert_eq!(client.error(&create(1000)).code, "53400");

    let refusal = client.error(&padded((1 << 20) + 1));
    assert!(
        refusal.message.contains("over the limit of 1048576 bytes"),
        "{refusal}"
    );
    assert!(client.error("IDENTIFY_SYSTEM").is_disconnect());

    let mut client = waltee.logical();
    client.create_slot("audit", "test_decoding");
    let mut stream = client.stream("START_REPLICATION SLOT audit LOGICAL 0/0");
    stream.client.send(b'd', b"r\0\0").unwrap();
    assert_eq!(stream.error().code, "08P01");
}

#[test]
fn consumers_cannot_take_a_standbys_place() {
    let primary = Cluster::start();
    let waltee = Waltee::builder(&primary).set("max_connections", 2).start();
    let consumer = || waltee.login().logical().try_connect();
    let mut consumers = vec![waltee.logical(), wait_for("a place", || consumer().ok())];
    assert_eq!(consumer().unwrap_err().code, "53300");
    waltee.physical().sql("IDENTIFY_SYSTEM");
    consumers.pop();
    wait_until("a place to be free", || consumer().is_ok());
}

#[test]
fn clients_that_never_log_in_keep_nobody_out() {
    let primary = Cluster::start();
    let waltee = Waltee::builder(&primary)
        .set("trust_loopback", false)
        .start();
    let loiter = || {
        let mut socket = Raw::connect(&waltee);
        socket.startup(VERSION, POSTGRES);
        assert_eq!(socket.receive().0, b'R');
        socket
    };
    primary.sql("ALTER ROLE postgres PASSWORD 'docket'");
    let login = waltee.login().logical().password("docket");
    wait_until("the password to be known", || login.try_connect().is_ok());

    let mut loiterers: Vec<_> = (0..256).map(|_| loiter()).collect();
    login.connect();
    assert_eq!(loiterers.remove(0).refusal().code, "53300");
    let refusal = loiterers.pop().unwrap().refusal();
    assert!(refusal.message.contains("longer than 10s"), "{refusal}");
}
