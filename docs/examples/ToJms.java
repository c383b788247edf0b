import java.io.ByteArrayOutputStream;
import java.io.IOException;
import java.io.InputStream;
import java.nio.charset.StandardCharsets;
import javax.jms.Connection;
import javax.jms.JMSException;
import javax.jms.MessageProducer;
import javax.jms.Session;
import org.apache.activemq.ActiveMQConnectionFactory;

/**
 * A command target that puts each line of its input on a JMS queue, as a persistent text message.
 * With tran.xml, a line is a transaction. Any failure ends it, and waltee starts it again.
 */
public final class ToJms {
    /** The most messages that one JMS transaction takes. */
    private static final int BATCH = 500;

    public static void main(String[] arguments) {
        if (arguments.length != 2) {
            System.err.println("usage: ToJms BROKER_URL QUEUE, with any login in JMS_USER and JMS_PASSWORD");
            System.exit(2);
        }
        try {
            relay(arguments[0], arguments[1]);
        } catch (IOException | JMSException | RuntimeException error) {
            System.err.println(error);
            System.exit(1);
        }
    }

    private static void relay(String url, String queue) throws IOException, JMSException {
        Connection connection = new ActiveMQConnectionFactory(url)
                .createConnection(System.getenv("JMS_USER"), System.getenv("JMS_PASSWORD"));
        Session session = connection.createSession(true, Session.SESSION_TRANSACTED);
        MessageProducer producer = session.createProducer(session.createQueue(queue));
        int unconfirmed = 0;
        for (String line; (line = readLine(System.in)) != null; ) {
            producer.send(session.createTextMessage(line));
            unconfirmed++;
            if (unconfirmed == BATCH || System.in.available() == 0) {
                // The broker has stored the messages when this returns, and only then may waltee hear of it.
                session.commit();
                System.out.print("ok\n".repeat(unconfirmed));
                System.out.flush();
                unconfirmed = 0;
            }
        }
        connection.close();
    }

    /** Returns null at the end of the input. A line that is cut off is dropped, since it will come again. */
    private static String readLine(InputStream input) throws IOException {
        ByteArrayOutputStream line = new ByteArrayOutputStream();
        for (int next; (next = input.read()) != '\n'; line.write(next)) {
            if (next < 0) {
                return null;
            }
        }
        return line.toString(StandardCharsets.UTF_8);
    }
}
