-- Every way of writing a row.
CREATE TABLE cases (id int PRIMARY KEY, court text NOT NULL, fee numeric(8, 2));
INSERT INTO cases VALUES (1, 'civil', 94.5), (2, 'probate', NULL);
COPY cases FROM STDIN;
3	family	0
4	traffic	\N
\.
UPDATE cases SET fee = fee + 1;
UPDATE cases SET id = id + 10 WHERE id > 2;
DELETE FROM cases WHERE id = 2;

-- Upserts.
INSERT INTO cases VALUES (1, 'civil', 1), (5, 'civil', 5) ON CONFLICT (id) DO UPDATE SET fee = excluded.fee;
INSERT INTO cases VALUES (5, 'civil', 6), (6, 'civil', 6) ON CONFLICT DO NOTHING;
SELECT current_setting('server_version_num')::int >= 150000 AS has_merge \gset
\if :has_merge
MERGE INTO cases USING (VALUES (5), (6), (7)) v (id) ON cases.id = v.id
WHEN MATCHED AND v.id = 5 THEN DELETE
WHEN MATCHED THEN UPDATE SET court = 'appeals'
WHEN NOT MATCHED THEN INSERT VALUES (v.id, 'new');
\endif

-- Row locks and maintenance change no row.
BEGIN;
SELECT 1 FROM cases FOR SHARE;
SAVEPOINT s;
SELECT 1 FROM cases FOR UPDATE;
UPDATE cases SET fee = 0 WHERE id = 1;
COMMIT;
VACUUM (FREEZE, ANALYZE) cases;

-- The first change after a checkpoint carries an image of the page.
CHECKPOINT;
UPDATE cases SET court = 'small claims' WHERE id = 1;
CHECKPOINT;
DELETE FROM cases WHERE id = 1;
CHECKPOINT;
COPY cases FROM STDIN;
20	civil	20
\.

-- Many pages, and a switch of segment in the middle.
BEGIN;
INSERT INTO cases SELECT n, repeat('c', n % 200) FROM generate_series(100, 1500) n;
SELECT pg_switch_wal();
UPDATE cases SET court = court || court WHERE id % 7 = 0;
COMMIT;

CREATE TABLE frozen (id int, note text);
BEGIN;
TRUNCATE frozen;
COPY frozen FROM STDIN (FREEZE);
1	frozen on arrival
\.
COMMIT;

CREATE TABLE docket (id serial PRIMARY KEY, case_id int REFERENCES cases ON DELETE CASCADE);
INSERT INTO docket (case_id) VALUES (20), (100);
DELETE FROM cases WHERE id = 20;
TRUNCATE docket RESTART IDENTITY;
TRUNCATE cases CASCADE;
TRUNCATE frozen, docket;

CREATE TABLE no_columns ();
INSERT INTO no_columns DEFAULT VALUES;
CREATE TABLE "Odd ""Name""" ("select" int, "Ünïcode column" text);
INSERT INTO "Odd ""Name""" VALUES (1, 'it''s');

SELECT format('CREATE TABLE wide (%s)', string_agg(format('c%s int', n), ', ')) FROM generate_series(1, 1600) n \gexec
INSERT INTO wide (c1, c9, c1600) VALUES (1, 9, 1600);

-- These are in no stream.
CREATE TEMP TABLE scratch AS SELECT 1 AS n;
CREATE UNLOGGED TABLE drafts AS SELECT 1 AS n;
SELECT nextval('docket_id_seq'), lo_from_bytea(0, 'large object');
