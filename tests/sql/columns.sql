-- Columns come, go and change, between transactions and inside them.
CREATE TABLE foo (f1 int);
BEGIN;
ALTER TABLE foo RENAME f1 TO f2;
INSERT INTO foo (f2) VALUES (1);
COMMIT;
CREATE TABLE bar AS SELECT n, n::text AS label FROM generate_series(1, 3) n;
SELECT * INTO baz FROM bar;

CREATE TABLE cases (id int PRIMARY KEY, court text, fee int);
ALTER TABLE cases REPLICA IDENTITY FULL;
INSERT INTO cases SELECT n, 'civil', n FROM generate_series(1, 8) n;

-- Old rows lack the columns with fast defaults. One default is long enough to be compressed.
ALTER TABLE cases ADD sealed bool NOT NULL DEFAULT false, ADD note text, ADD tags text[] DEFAULT '{a,b}';
UPDATE cases SET fee = 0 WHERE id = 1;
ALTER TABLE cases ADD notice text DEFAULT repeat('hear ye ', 600);
ALTER TABLE cases ALTER sealed SET DEFAULT true;
DELETE FROM cases WHERE id = 2;

BEGIN;
UPDATE cases SET fee = 1 WHERE id = 3;
ALTER TABLE cases DROP court, DROP notice;
UPDATE cases SET fee = 2 WHERE id = 4;
ALTER TABLE cases ADD court int DEFAULT 13;
DELETE FROM cases WHERE id = 5;
ALTER TABLE cases ALTER note TYPE varchar;
UPDATE cases SET note = 'no rewrite' WHERE id = 6;
ALTER TABLE cases ALTER fee TYPE numeric(8, 2);
UPDATE cases SET fee = 2.5 WHERE id = 7;
ALTER TABLE cases ADD serial_number int GENERATED ALWAYS AS IDENTITY;
INSERT INTO cases (id) VALUES (9);
COMMIT;

CREATE TABLE fees (id int PRIMARY KEY, net int, gross int GENERATED ALWAYS AS (net * 2) STORED, note text);
INSERT INTO fees (id, net) VALUES (1, 10);
UPDATE fees SET net = 11;
ALTER TABLE fees REPLICA IDENTITY FULL;
ALTER PUBLICATION everything SET (publish = 'insert, truncate');
UPDATE fees SET net = 12;
ALTER PUBLICATION everything SET (publish = 'insert, update, delete, truncate');
ALTER TABLE fees ALTER gross DROP EXPRESSION;
UPDATE fees SET gross = 0;
SELECT current_setting('server_version_num')::int >= 180000 AS has_virtual \gset
\if :has_virtual
ALTER TABLE fees ADD tax int GENERATED ALWAYS AS (net / 10) VIRTUAL;
INSERT INTO fees (id, net) VALUES (2, 20);
\endif

BEGIN;
CREATE TABLE fleeting (n int);
INSERT INTO fleeting VALUES (1);
TRUNCATE fleeting;
INSERT INTO fleeting VALUES (2);
DROP TABLE fleeting;
CREATE TABLE fleeting (t text);
INSERT INTO fleeting VALUES ('another table of the same name');
COMMIT;
