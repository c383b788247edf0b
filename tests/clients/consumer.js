// Creates a publication and a slot, and prints each change to a row until it sees id 0.
//
// usage: node consumer.js URL
const { Client } = require('pg');
const { LogicalReplicationService, PgoutputPlugin } = require('pg-logical-replication');

/**
 * @param {string} connectionString
 * @returns {Promise<void>}
 */
async function consume(connectionString) {
  const client = new Client({ connectionString });
  await client.connect();
  await client.query('CREATE PUBLICATION node FOR TABLE docket');
  await client.query('SELECT * FROM pg_create_logical_replication_slot($1, $2)', ['node', 'pgoutput']);
  await client.end();

  const service = new LogicalReplicationService({ connectionString });
  service.on('data', (_lsn, change) => {
    if (change.new?.id === 0) {
      process.exit(0);
    } else if (change.tag === 'delete') {
      console.log(`DELETE FROM docket WHERE id = ${change.key.id};`);
    } else if (change.new) {
      console.log(`INSERT INTO docket VALUES (${change.new.id}, '${change.new.title}')
        ON CONFLICT (id) DO UPDATE SET title = excluded.title;`);
    }
  });
  await service.subscribe(new PgoutputPlugin({ protoVersion: 1, publicationNames: ['node'] }), 'node');
}

consume(process.argv.at(-1));
