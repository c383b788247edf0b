import java.nio.ByteBuffer;
import java.nio.charset.StandardCharsets;
import java.sql.Connection;
import java.sql.DriverManager;
import java.sql.PreparedStatement;
import java.sql.ResultSet;
import org.postgresql.PGConnection;
import org.postgresql.replication.PGReplicationStream;

/** Writes through the port, and prints the changes twice: from SQL, and from a stream. */
class Consumer {
    public static void main(String[] arguments) throws Exception {
        String url = "jdbc:postgresql://127.0.0.1:" + arguments[0]
            + "/postgres?user=postgres&password=postgres&targetServerType=primary";
        String replicating = "&replication=database&preferQueryMode=simple&assumeMinServerVersion=14";
        try (Connection sql = DriverManager.getConnection(url);
             Connection replication = DriverManager.getConnection(url + replicating)) {
            var api = replication.unwrap(PGConnection.class).getReplicationAPI();
            api.createReplicationSlot().logical().withSlotName("jdbc").withOutputPlugin("test_decoding").make();

            // After five rounds the driver keeps its statements prepared.
            sql.setAutoCommit(false);
            PreparedStatement last = sql.prepareStatement("SELECT max(id) FROM docket");
            PreparedStatement insert = sql.prepareStatement("INSERT INTO docket VALUES (?, ?)");
            for (int round = 0; round < 8; round++) {
                ResultSet found = last.executeQuery();
                found.next();
                for (int step = 1; step <= 2; step++) {
                    insert.setInt(1, found.getInt(1) + step);
                    insert.setString(2, "round " + round);
                    insert.addBatch();
                }
                insert.executeBatch();
                sql.commit();
            }

            PreparedStatement peek = sql.prepareStatement(
                "SELECT data FROM pg_logical_slot_peek_changes(?, NULL, NULL, 'skip-empty-xacts', ?)");
            peek.setString(1, "jdbc");
            peek.setString(2, "on");
            peek.setFetchSize(5);
            int count = 0;
            for (ResultSet changes = peek.executeQuery(); changes.next(); count++) {
                System.out.println(changes.getString(1));
            }
            sql.commit();

            PGReplicationStream stream = api.replicationStream().logical().withSlotName("jdbc")
                .withSlotOption("skip-empty-xacts", true).start();
            for (; count > 0; count--) {
                ByteBuffer message = stream.read();
                System.out.println(StandardCharsets.UTF_8.decode(message));
            }
            stream.close();
        }
    }
}
