//! The template and the program of `docs/examples`, against a real ActiveMQ.

#[expect(dead_code, unused_imports, reason = "the other tests use the rest")]
mod support;

use std::fs;
use std::path::Path;
use std::process::Command;

use support::*;

const JARS: &str = "/usr/share/activemq/lib/*";
const EXAMPLES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/examples");

const BROKER: &str = "public class Broker {
    public static void main(String[] arguments) throws Exception {
        var broker = new org.apache.activemq.broker.BrokerService();
        broker.setUseJmx(false);
        broker.setDataDirectory(arguments[1]);
        broker.addConnector(arguments[0]);
        broker.start();
        System.out.println(\"started\");
        broker.waitUntilStopped();
    }
}";

/// It parses each message, and prints its new values in hex until it meets the value `last`.
const READER: &str = "public class Reader {
    public static void main(String[] arguments) throws Exception {
        var connection = new org.apache.activemq.ActiveMQConnectionFactory(arguments[0]).createConnection();
        connection.start();
        var session = connection.createSession(false, javax.jms.Session.AUTO_ACKNOWLEDGE);
        var consumer = session.createConsumer(session.createQueue(\"tran\"));
        for (String value = \"\"; !value.equals(\"last\"); ) {
            var text = ((javax.jms.TextMessage) consumer.receive(60000)).getText();
            var source = new org.xml.sax.InputSource(new java.io.StringReader(text));
            value = javax.xml.xpath.XPathFactory.newInstance().newXPath()
                .evaluate(\"/transaction/*/new/column[@name = 'entry']\", source);
            System.out.println(java.util.HexFormat.of().formatHex(value.getBytes(\"UTF-8\")));
        }
        connection.close();
    }
}";

fn java(dir: &Path, class: &str, url: &str) -> Command {
    let mut java = Command::new("java");
    java.args(["-cp", &format!("{}:{JARS}", dir.display()), class, url]);
    java
}

fn start_broker(dir: &Path, url: &str) -> Process {
    let broker = Process::spawn(java(dir, "Broker", url).arg(dir.join("data")));
    broker.wait_for_log("started");
    broker
}

#[test]
fn each_transaction_reaches_the_queue_as_xml_through_kills_of_the_broker_and_of_waltee() {
    let (primary, scratch, port) = (Cluster::start(), scratch(), Port::reserve().unwrap());
    let (dir, url) = (scratch.path(), format!("tcp://127.0.0.1:{}", port.number));
    fs::write(dir.join("Broker.java"), BROKER).unwrap();
    fs::write(dir.join("Reader.java"), READER).unwrap();
    let sources = [
        "Broker.java",
        "Reader.java",
        &format!("{EXAMPLES}/ToJms.java"),
    ];
    run(Command::new("javac")
        .current_dir(dir)
        .args(["-cp", JARS, "-d", "."])
        .args(sources));
    let broker = start_broker(dir, &url);

    primary.sql("CREATE TABLE docket (id serial PRIMARY KEY, entry text, judge text)");
    let keys = format!(
        "kind = 'command'\ntemplate = '{EXAMPLES}/tran.xml'\ncommand = ['java', '-cp', '{}:{JARS}', 'ToJms', '{url}', 'tran']",
        dir.display()
    );
    let mut waltee = Waltee::builder(&primary).target("tran", &keys).start();
    waltee.wait_for_target("streaming");
    let file = |numbers: std::ops::Range<u32>| {
        let entry = |n| {
            format!(
                "BEGIN; INSERT INTO docket (entry) VALUES (E'{n} <a> & \"§\" ]]>\\n\\t''𝄞'); COMMIT;"
            )
        };
        primary.sql(&String::from_iter(numbers.map(entry)));
    };
    file(0..100);
    let end = primary.flush();
    wait_until("the first hundred to be confirmed", || {
        let shown = waltee.wait_for_target("tran");
        let position = shown.split_whitespace().find(|it| it.contains('/'));
        position.is_some_and(|it| Lsn::parse(it) >= end)
    });
    file(100..200);
    drop(broker);
    file(200..300);
    waltee.wait_for_target("last said: javax.jms.JMSException");
    let _broker = start_broker(dir, &url);
    waltee.wait_for_target("streaming");
    file(300..400);
    waltee.kill();
    waltee.start_again();
    primary.script(
        "UPDATE docket SET judge = 'x' WHERE id = 400; ALTER TABLE docket DROP judge; CREATE TABLE gone AS SELECT 1 AS n;
         TRUNCATE gone; SELECT pg_logical_emit_message(false, 'alone', '');
         BEGIN; SELECT pg_logical_emit_message(true, 'waltee.context', '{\"user\": \"<a>\"}');
         INSERT INTO docket (entry) VALUES ('last'); COMMIT;",
    );

    let (output, mut received) = (run(&mut java(dir, "Reader", &url)), Vec::new());
    for line in output.lines().filter(|it| !it.is_empty()) {
        if !received.contains(&line) {
            received.push(line);
        }
    }
    let filed = "SELECT encode(convert_to(entry, 'UTF8'), 'hex') FROM docket ORDER BY id";
    assert_eq!(received.join("\n"), primary.value(filed));
}
