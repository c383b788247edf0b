//! What replaces audit triggers: `row_as_of` on a long trail, the primary's throughput, and a command target.

use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Seek, SeekFrom, Write};
use std::thread::sleep;
use std::time::Duration;

use crate::support::*;
use crate::{quiet_primary, timed};

const CLIENTS: usize = 4;
const TRIGGERS: &str = "CREATE TABLE audit (id bigserial PRIMARY KEY, at timestamptz, xid bigint, who text, operation text,
        table_name text, old_row jsonb, new_row jsonb);
    CREATE INDEX ON audit (table_name, at);
    CREATE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN
        INSERT INTO audit VALUES (DEFAULT, now(), txid_current(), session_user, TG_OP, TG_TABLE_NAME, to_jsonb(old), to_jsonb(new));
        RETURN NULL; END$$;
    SELECT format('CREATE TRIGGER audit AFTER INSERT OR UPDATE OR DELETE ON %I FOR EACH ROW EXECUTE FUNCTION audit()', tablename)
    FROM pg_tables WHERE tablename LIKE 'pgbench%' \\gexec";

fn hub() -> Hub {
    let server = || quiet_primary().setting("shared_buffers", "512MB");
    let mut hub = Hub::new(
        [server().start()],
        server().setting("wal_level", "replica").start(),
    );
    hub.add_target("audit", "mode = 'history'");
    hub
}

/// Waits, for as long as it takes, until the target has all that was committed.
fn catch_up(hub: &Hub, target: &str) {
    let end = hub.counties[0].primary.flush();
    let position = |line: String| {
        line.split_whitespace()
            .nth(2)
            .filter(|it| it.contains('/'))
            .map(Lsn::parse)
    };
    while position(hub.show(target, "dane")).is_none_or(|it| it < end) {
        sleep(Duration::from_millis(50));
    }
}

fn pgbench(primary: &Cluster, transactions: usize) -> Duration {
    let mut pgbench = primary.program("pgbench");
    pgbench.args(["--no-vacuum", "--protocol=prepared"]);
    pgbench.args([
        format!("-c{CLIENTS}"),
        format!("-t{}", transactions / CLIENTS),
    ]);
    timed(|| run(&mut pgbench)).0
}

/// Each round adds one to every row's fee, so the right answer is known for any time between two.
pub fn measure_row_as_of() {
    const ROUNDS: usize = 5;
    let (mut hub, rows, hot) = (hub(), scaled(980_000), scaled(20_000));
    hub.start();
    let (mut source, mut times) = (hub.counties[0].primary.connect(), Vec::new());
    source.sql("CREATE TABLE cases (id int PRIMARY KEY, status text, fee int); CREATE TABLE counter (id int PRIMARY KEY, fee int)");
    source.sql("INSERT INTO counter VALUES (1, 0); SET synchronous_commit = off");
    for round in 1..=ROUNDS {
        for first in (1..=rows).step_by(10_000) {
            let last = (first + 9_999).min(rows);
            source.sql(&match round {
                1 => {
                    format!("INSERT INTO cases SELECT generate_series({first}, {last}), 'open', 1")
                }
                _ => format!("UPDATE cases SET fee = fee + 1 WHERE id BETWEEN {first} AND {last}"),
            });
        }
        source.sql(&format!("DO $$BEGIN FOR n IN 1..{hot} LOOP UPDATE counter SET fee = {round}; COMMIT; END LOOP; END$$"));
        times.push(source.value("SELECT clock_timestamp()"));
    }
    source.sql("SET synchronous_commit = on; INSERT INTO counter VALUES (2, 0)");
    catch_up(&hub, "audit");
    let (mut central, mut rng) = (hub.central.connect(), rng());
    central.sql("ANALYZE");
    println!(
        "{} entries",
        central.value("SELECT count(*) FROM waltee.history")
    );
    println!(
        "\n{:<44} {:>10} {:>10} {:>24}",
        "1,000 random keys and times", "median", "99%", "median / SELECT by key"
    );
    let plain = percentiles(|| {
        source.value(&format!(
            "SELECT fee FROM cases WHERE id = {}",
            rng.usize(1..=rows)
        ))
    });
    let hot = format!("a row with {} entries", hot * ROUNDS);
    for (what, table, rows) in [
        ("a row with 5 entries", "cases", rows),
        (&hot, "counter", 1),
    ] {
        let [median, high] = percentiles(|| {
            let (id, round) = (rng.usize(1..=rows), rng.usize(..ROUNDS));
            let sql = format!(
                "SELECT waltee.row_as_of('dane', 'public.{table}', '{{\"id\": {id}}}', '{}') ->> 'fee'",
                times[round]
            );
            assert_eq!(central.value(&sql), (round + 1).to_string());
        });
        println!(
            "{what:<44} {median:>7.2} ms {high:>7.2} ms {:>24.1}",
            median / plain[0]
        );
    }
}

/// Returns the median and the 99th percentile of 1,000 runs, in milliseconds.
fn percentiles<T>(mut work: impl FnMut() -> T) -> [f64; 2] {
    let mut times: Vec<_> = (0..1000).map(|_| timed(&mut work).0).collect();
    times.sort();
    [500, 990].map(|it| times[it].as_secs_f64() * 1000.0)
}

/// In a deployment, waltee and the audit table do not take the primary's cores. So the run is
/// made with both at work, with waltee alone, and with neither.
pub fn measure_triggers() {
    let (mut hub, count) = (hub(), scaled(30_000).next_multiple_of(CLIENTS));
    run(hub.counties[0]
        .primary
        .program("pgbench")
        .args(["--initialize", "--scale=10"]));
    hub.start();
    catch_up(&hub, "audit");
    let measure = |hub: &Hub| {
        let primary = &hub.counties[0].primary;
        primary.script("VACUUM; CHECKPOINT;");
        let (before, time) = (primary.flush(), pgbench(primary, count));
        [
            count as f64 / time.as_secs_f64(),
            (primary.flush().0 - before.0) as f64 / count as f64,
        ]
    };
    let together = measure(&hub);
    catch_up(&hub, "audit");
    hub.central.stop();
    let apart = measure(&hub);
    hub.central.start_again();
    catch_up(&hub, "audit");
    let recorded = hub.central.value("SELECT count(*) FROM waltee.history WHERE table_name = 'pgbench_history' AND operation = 'insert'");
    assert_eq!(recorded, (2 * count).to_string());
    hub.stop();
    let alone = measure(&hub);
    hub.counties[0].primary.script(TRIGGERS);
    let triggers = measure(&hub);
    assert_eq!(
        hub.counties[0].primary.value("SELECT count(*) FROM audit"),
        (4 * count).to_string()
    );
    println!(
        "\n{:<56} {:>8} {:>12} {:>10}",
        format!("{count} pgbench transactions"),
        "tps",
        "/ triggers",
        "WAL each"
    );
    for (what, [tps, wal]) in [
        ("an audit trigger on each table", triggers),
        ("no trigger, with the WAL kept for waltee", alone),
        (
            "waltee on the same cores, the table filled afterwards",
            apart,
        ),
        ("waltee and the audit table on the same cores", together),
    ] {
        println!(
            "{what:<56} {tps:>8.0} {:>12.2} {wal:>8.0} B",
            tps / triggers[0]
        );
    }
}

/// Both targets clear the same backlog, which is decoded already, and sync what they store.
pub fn measure_command() {
    let (primary, dir, count) = (
        quiet_primary().start(),
        scratch(),
        scaled(100_000).next_multiple_of(CLIENTS),
    );
    primary.pgbench_tables(true);
    let (program, stored) = (std::env::current_exe().unwrap(), dir.path().join("stored"));
    let targets = [
        (
            "file",
            format!("kind = 'file'\ndirectory = {:?}", dir.path()),
        ),
        (
            "command",
            format!("kind = 'command'\ncommand = [{program:?}, 'store', {stored:?}]"),
        ),
    ];
    let mut waltee = Waltee::builder(&primary).stopped();
    targets
        .iter()
        .for_each(|(name, keys)| waltee.add_target(name, keys));
    waltee.start_again();
    wait_until("both to stream", || {
        waltee
            .wait_for_target("streaming")
            .matches("streaming")
            .count()
            == 2
    });
    waltee.remove_targets();
    waltee.restart();
    pgbench(&primary, count);
    waltee.wait_until_decoded(&primary);
    let outputs = [dir.path().join("default"), stored];
    let times = [0, 1].map(|index| {
        waltee.remove_targets();
        waltee.add_target(targets[index].0, &targets[index].1);
        waltee.command();
        waltee.process().signal(nix::sys::signal::Signal::SIGHUP);
        let is_done = || {
            files_under(&outputs[index])
                .iter()
                .any(|it| ends_backlog(it))
        };
        timed(|| {
            while !is_done() {
                sleep(Duration::from_millis(2))
            }
        })
        .0
    });
    println!("\n{count} pgbench transactions");
    for ((name, _), time) in targets.iter().zip(times) {
        let (rate, ratio) = (
            count as f64 / time.as_secs_f64(),
            times[0].div_duration_f64(time),
        );
        println!("{name:<8} {rate:>9.0} a second, {ratio:.2} of the file target's speed");
    }
}

/// Whether the file ends with the message that [`Waltee::wait_until_decoded`] wrote.
fn ends_backlog(path: &std::path::Path) -> bool {
    let tail = || {
        let mut file = File::open(path)?;
        file.seek(SeekFrom::End(-1000))?;
        io::read_to_string(file)
    };
    tail().is_ok_and(|it| it.contains(r#""prefix":"decoded""#))
}

/// The program of the command target. It syncs and answers when its input pauses, and at least every 10,000 transactions.
pub fn store(path: &str) -> io::Result<()> {
    let mut input = BufReader::with_capacity(1 << 20, io::stdin());
    let mut file = BufWriter::with_capacity(
        256 << 10,
        File::options().append(true).create(true).open(path)?,
    );
    let (mut line, mut unanswered) = (Vec::new(), 0);
    while input.read_until(b'\n', &mut line)? > 0 {
        file.write_all(&line)?;
        unanswered += usize::from(line.starts_with(br#"{"v":1,"op":"commit""#));
        line.clear();
        if unanswered >= 10_000 || input.buffer().is_empty() {
            file.flush()?;
            file.get_ref().sync_data()?;
            io::stdout().write_all("ok\n".repeat(std::mem::take(&mut unanswered)).as_bytes())?;
        }
    }
    Ok(())
}
