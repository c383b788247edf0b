//! The port's sessions as other clients see and signal them, and the state that each keeps.

use crate::support::*;

const HOLDER: &str = "SELECT active_pid FROM pg_replication_slots WHERE slot_name = 'feed'";

fn start(mut client: Client, sql: &str) -> Stream {
    if !sql.is_empty() {
        client.sql(sql);
    }
    client.stream(&Format::test_decoding().command("feed", Lsn(0)))
}

#[test]
fn a_slots_holder_is_ended_by_the_roles_that_could_end_it_natively() {
    let centre = Centre::start();
    let (primary, waltee) = (&centre.primary, &centre.waltee);
    primary.sql(
        "CREATE ROLE reader LOGIN REPLICATION; CREATE ROLE stranger LOGIN REPLICATION;
         CREATE ROLE warden LOGIN REPLICATION IN ROLE pg_signal_backend",
    );
    waltee.wait_until_decoded(primary);
    let mut bystander = waltee.connect();
    for server in [Login::new(primary.port()), Login::new(waltee.port())] {
        let as_role = |role| server.clone().user(role);
        let mut admin = server.connect();
        server
            .clone()
            .logical()
            .connect()
            .create_slot("feed", "test_decoding");
        // The holder has a backend on the standby only once it has run SQL.
        for first_sql in ["", "SELECT 1"] {
            for (holder, caller, allowed) in [
                ("reader", "reader", true),
                ("reader", "warden", true),
                ("reader", "stranger", false),
                ("postgres", "warden", false),
            ] {
                let stream = start(as_role(holder).logical().connect(), first_sql);
                let pid = admin.value(HOLDER);
                let in_use = admin.error("SELECT pg_drop_replication_slot('feed')");
                assert!(in_use.message.ends_with(&format!("PID {pid}")), "{in_use}");
                let outcome = as_role(caller)
                    .connect()
                    .try_sql(&format!("SELECT pg_terminate_backend({pid})"));
                let outcome = outcome.map(|it| it.text()).map_err(|it| it.code);
                assert_eq!(
                    outcome,
                    if allowed {
                        Ok("t".into())
                    } else {
                        Err("42501".into())
                    }
                );
                if !allowed {
                    assert_eq!(admin.value(HOLDER), pid);
                    let at_once = "SELECT pg_terminate_backend(active_pid, 5000) FROM pg_replication_slots WHERE slot_name = 'feed'";
                    assert_eq!(admin.value(at_once), "t");
                }
                assert_eq!(stream.error().code, "57P01");
                wait_until("the slot to be free", || admin.value(HOLDER).is_empty());
            }
        }
        let stream = start(server.clone().logical().connect(), "");
        let cancel = "SELECT pg_cancel_backend(pid) FROM pg_stat_activity JOIN pg_replication_slots ON pid = active_pid
            WHERE slot_name = 'feed' AND backend_type = 'walsender'";
        assert_eq!(admin.value(cancel), "t");
        assert_eq!(stream.error().code, "57014");
    }
    assert_eq!(bystander.value("SELECT 1"), "1");
}

#[test]
fn a_sessions_state_lasts_while_it_streams_and_the_stream_ends_with_it() {
    let mut centre = Centre::start();
    centre.waltee.logical().create_slot("feed", "test_decoding");
    let mut rival = centre.waltee.connect();
    let stream = start(
        centre.waltee.logical(),
        "SELECT pg_advisory_lock(72); PREPARE kept AS SELECT 7",
    );
    assert_eq!(rival.value("SELECT pg_try_advisory_lock(72)"), "f");
    let locker = rival.value("SELECT pid FROM pg_locks WHERE locktype = 'advisory'");
    assert_eq!(rival.value(HOLDER), locker);
    let (mut leader, _) = stream.finish();
    assert_eq!(leader.value("EXECUTE kept"), "7");

    // A rival could take the lock now, so its holder must not go on. Others do.
    let stream = start(leader, "");
    let mut other = centre.waltee.logical();
    other.create_slot("other", "test_decoding");
    other.sql("SELECT 1");
    let mut other = other.stream(&Format::test_decoding().command("other", Lsn(0)));
    centre.standby.restart();
    assert_eq!(stream.error().code, "57P01");
    centre.primary.sql("CREATE TABLE docket ()");
    assert!(other.data().1.starts_with(b"BEGIN"));
    let shown = "SELECT active_pid > 1 << 22 FROM pg_replication_slots WHERE slot_name = 'other'";
    assert_eq!(centre.waltee.connect().value(shown), "t");
}

#[test]
fn consumers_and_standbys_are_listed_with_their_lag() {
    for major in server_majors() {
        let centre = Centre::of(Cluster::builder().major(major));
        let (primary, waltee) = (&centre.primary, &centre.waltee);
        primary.sql("CREATE ROLE reader LOGIN REPLICATION; CREATE ROLE other LOGIN REPLICATION; CREATE TABLE docket (id int)");
        waltee.wait_until_decoded(primary);
        let servers = [Login::new(primary.port()), Login::new(waltee.port())];
        let mut streams = servers.each_ref().map(|server| {
            let login = server
                .clone()
                .user("reader")
                .parameter("application_name", "it's $$");
            let mut client = login.logical().connect();
            client.create_slot("feed", "test_decoding");
            start(client, "")
        });
        primary.sql("INSERT INTO docket VALUES (1)");
        for stream in &mut streams {
            let [_begin, _insert, (end, _commit)] = [(); 3].map(|()| stream.data());
            stream.confirm(end);
        }
        let listed = "SELECT usename, application_name, client_addr, backend_start < now(), state, sync_state,
              sent_lsn >= flush_lsn, flush_lsn = confirmed_flush_lsn
            FROM pg_stat_replication JOIN pg_replication_slots ON pid = active_pid WHERE slot_name = 'feed'";
        let expected = "reader|it's $$|127.0.0.1|t|streaming|async|t|t";
        for server in &servers {
            let mut client = server.connect();
            wait_until("the confirmation to show", || {
                client.value(listed) == expected
            });
        }
        for (role, sql) in [
            ("reader", listed),
            ("other", listed),
            (
                "postgres",
                "SELECT * FROM pg_stat_replication, pg_stat_replication_slots WHERE false",
            ),
            (
                "postgres",
                "SELECT slot_name, spill_txns FROM pg_stat_replication_slots",
            ),
        ] {
            let [native, ours] = servers
                .each_ref()
                .map(|it| it.clone().user(role).connect().sql(sql));
            assert_eq!(ours, native, "{role}: {sql}");
        }

        let mut client = waltee.connect();
        let totals = "SELECT total_txns, total_bytes > 0 FROM pg_stat_replication_slots";
        assert_eq!(client.value(totals), "1|t");
        let lag = "SELECT flush_lag BETWEEN '0 s' AND '90 s' FROM pg_stat_replication WHERE usename = 'reader'";
        assert_eq!(client.value(lag), "t");
        let standby = format!(
            "SELECT state, replay_lsn >= '{}', reply_time > backend_start FROM pg_stat_replication WHERE application_name = 'walreceiver'",
            primary.flush()
        );
        wait_until("the standby to be listed", || {
            client.value(&standby) == "streaming|t|t"
        });
    }
}
