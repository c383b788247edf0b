-- Logical messages and replication origins.
CREATE TABLE cases (id int PRIMARY KEY);
BEGIN;
INSERT INTO cases VALUES (1);
SELECT pg_logical_emit_message(true, 'clerk', 'with the transaction');
SELECT pg_logical_emit_message(false, 'clerk', 'ahead of it');
SAVEPOINT s;
SELECT pg_logical_emit_message(true, 'clerk', 'undone');
ROLLBACK TO s;
COMMIT;
SELECT pg_logical_emit_message(true, 'clerk', 'alone');

SELECT pg_replication_origin_create('county');
SELECT pg_replication_origin_session_setup('county');
BEGIN;
SELECT pg_replication_origin_xact_setup('1/2345', '2031-03-04 09:30+00');
INSERT INTO cases VALUES (2);
COMMIT;
SELECT pg_replication_origin_session_reset();
INSERT INTO cases VALUES (3);
