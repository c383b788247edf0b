-- Every shape of change, on names and values that need quoting.
CREATE SCHEMA "Clerk's ""Office""";
CREATE TYPE stage AS ENUM ('filed', 'closed');
CREATE TYPE "Clerk's ""Office"""."Seal" AS ENUM ('open', 'sealed');
CREATE TYPE "Venue" AS ENUM ('circuit');
CREATE TYPE public.path AS (step int);
CREATE DOMAIN fee AS numeric(8, 2);
CREATE DOMAIN late_fee AS fee;
CREATE DOMAIN counts AS int[];
CREATE DOMAIN flag AS boolean;
CREATE TABLE docket (
    id int PRIMARY KEY, dropped int, "user" varchar(20) NOT NULL, json bigint, "Fee" fee, late late_fee,
    counts counts, stages stage[], seal "Clerk's ""Office"""."Seal", venue "Venue", venues "Venue"[],
    route public.path, flag flag, open boolean, scan bytea, bits bit(3), code char(4), letter "char",
    ratio float8, amount numeric(5), filed timestamp(2) with time zone, term interval day to second(1),
    hour time(0), brief text, twice int GENERATED ALWAYS AS (id * 2) STORED
);
ALTER TABLE docket DROP dropped, ALTER brief SET STORAGE EXTERNAL;
INSERT INTO docket VALUES
    (1, E'it''s "§"\\\n\t\x01', 9007199254740993, 1.5, 2, '{1}', '{filed}', 'open', 'circuit', '{circuit}',
     '(1)', true, false, '\x00ff', '101', 'ab', 'c', 1e100, 12, '2024-02-29 12:00+02', '1 day', '08:30', repeat('b', 9000));
INSERT INTO docket (id, "user", ratio, amount) VALUES (2, '', '-Infinity', 'NaN');
UPDATE docket SET open = true WHERE id = 1;
UPDATE docket SET id = 3 WHERE id = 1;
DELETE FROM docket WHERE id = 2;

CREATE TABLE "Clerk's ""Office""".whole (id int PRIMARY KEY, note text, brief text);
ALTER TABLE "Clerk's ""Office""".whole REPLICA IDENTITY FULL, ALTER brief SET STORAGE EXTERNAL;
CREATE TABLE keyless (id int, note text);
ALTER TABLE keyless REPLICA IDENTITY FULL;
CREATE TABLE indexed (id int PRIMARY KEY, code text NOT NULL, note text);
CREATE UNIQUE INDEX by_code ON indexed (code) INCLUDE (note);
ALTER TABLE indexed REPLICA IDENTITY USING INDEX by_code;
CREATE TABLE bare ();
BEGIN;
INSERT INTO bare DEFAULT VALUES;
INSERT INTO "Clerk's ""Office""".whole VALUES (1, NULL, repeat('w', 9000));
UPDATE "Clerk's ""Office""".whole SET note = 'n';
DELETE FROM "Clerk's ""Office""".whole;
INSERT INTO keyless VALUES (1, NULL);
UPDATE keyless SET id = 2;
DELETE FROM keyless;
INSERT INTO indexed VALUES (1, 'a', 'n');
UPDATE indexed SET id = 2;
UPDATE indexed SET code = 'b';
DELETE FROM indexed;
COMMIT;
COPY keyless FROM STDIN;
1	one
2	\N
\.
CREATE MATERIALIZED VIEW summary AS SELECT id FROM keyless;
TRUNCATE keyless, "Clerk's ""Office""".whole;
TRUNCATE keyless RESTART IDENTITY;
TRUNCATE keyless CASCADE;
TRUNCATE keyless RESTART IDENTITY CASCADE;

SELECT pg_logical_emit_message(true, 'audit', 'alone');
BEGIN;
SELECT pg_logical_emit_message(false, 'audit', 'at "once"');
INSERT INTO keyless VALUES (3, 'three');
SELECT pg_logical_emit_message(true, 'other', '\x610062'::bytea);
COMMIT;

SELECT pg_replication_origin_create('county');
SELECT pg_replication_origin_session_setup('county');
BEGIN;
SELECT pg_replication_origin_xact_setup('AB/CD', '2020-01-02 03:04:05.6+00');
INSERT INTO keyless VALUES (4, 'from the county');
COMMIT;
SELECT pg_logical_emit_message(false, 'audit', 'from the county');
BEGIN;
INSERT INTO keyless VALUES (5, 'only this row is from the county');
SELECT pg_replication_origin_session_reset();
INSERT INTO keyless VALUES (6, 'local');
COMMIT;
