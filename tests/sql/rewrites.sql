-- Tables and catalogs move to new files, schemas and tablespaces.
CREATE TABLE cases (id serial PRIMARY KEY, court text DEFAULT 'civil');
INSERT INTO cases DEFAULT VALUES;
VACUUM FULL cases;
INSERT INTO cases DEFAULT VALUES;
CLUSTER cases USING cases_pkey;
INSERT INTO cases DEFAULT VALUES;
ALTER TABLE cases SET UNLOGGED;
INSERT INTO cases DEFAULT VALUES;
ALTER TABLE cases SET LOGGED;
INSERT INTO cases DEFAULT VALUES;

CREATE SCHEMA archive;
BEGIN;
ALTER TABLE cases SET SCHEMA archive;
INSERT INTO archive.cases DEFAULT VALUES;
ALTER TABLE archive.cases RENAME TO old_cases;
INSERT INTO archive.old_cases DEFAULT VALUES;
ALTER TABLE archive.old_cases SET SCHEMA public;
ALTER TABLE old_cases RENAME TO cases;
COMMIT;

SET allow_in_place_tablespaces = on;
CREATE TABLESPACE vault LOCATION '';
BEGIN;
INSERT INTO cases DEFAULT VALUES;
ALTER TABLE cases SET TABLESPACE vault;
INSERT INTO cases DEFAULT VALUES;
COMMIT;
VACUUM FULL cases;
UPDATE cases SET court = 'in the vault' WHERE id = 1;
ALTER TABLE cases SET TABLESPACE pg_default;
DELETE FROM cases WHERE id = 1;

-- Mapped catalogs, shared ones and ordinary ones, each followed by DDL that needs them.
VACUUM FULL pg_class;
ALTER TABLE cases RENAME TO matters;
INSERT INTO matters DEFAULT VALUES;
VACUUM FULL pg_attribute;
ALTER TABLE matters ADD fee int DEFAULT 5;
INSERT INTO matters DEFAULT VALUES;
VACUUM FULL pg_type, pg_enum, pg_namespace, pg_index, pg_range, pg_inherits, pg_publication;
VACUUM FULL pg_database, pg_authid;
CREATE TYPE archive.shelf AS ENUM ('top');
CREATE TABLE archive.boxes (id int PRIMARY KEY, shelf archive.shelf);
INSERT INTO archive.boxes VALUES (1, 'top');
CLUSTER pg_class USING pg_class_oid_index;
REINDEX TABLE pg_class;
BEGIN;
INSERT INTO matters DEFAULT VALUES;
CLUSTER pg_attribute USING pg_attribute_relid_attnum_index;
ROLLBACK;
BEGIN;
CLUSTER pg_namespace USING pg_namespace_oid_index;
ALTER TABLE matters SET SCHEMA archive;
INSERT INTO archive.matters DEFAULT VALUES;
COMMIT;

-- Pruned catalog pages are used again.
SELECT format('CREATE TABLE t%s (a int, b text); DROP TABLE t%1$s', n) FROM generate_series(1, 30) n \gexec
VACUUM pg_class, pg_attribute, pg_type;
CHECKPOINT;
CREATE TABLE reused AS SELECT 1 AS a, 'b' AS b;

CREATE MATERIALIZED VIEW totals AS SELECT court, count(*) FROM archive.matters GROUP BY court;
CREATE UNIQUE INDEX ON totals (court);
INSERT INTO archive.matters (court) VALUES ('probate');
REFRESH MATERIALIZED VIEW totals;
INSERT INTO archive.matters (court) VALUES ('probate'), ('family');
REFRESH MATERIALIZED VIEW CONCURRENTLY totals;
