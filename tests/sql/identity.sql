-- Every replica identity, and changes of it.
CREATE TABLE cases (id int PRIMARY KEY, court text NOT NULL, number int NOT NULL, note text);
CREATE UNIQUE INDEX by_number ON cases (number, court) INCLUDE (note);
CREATE PROCEDURE exercise() LANGUAGE sql AS $$
    INSERT INTO cases VALUES (1, 'civil', 417, NULL);
    UPDATE cases SET note = 'no key changes';
    UPDATE cases SET id = 2;
    UPDATE cases SET number = 418, note = NULL;
    UPDATE cases SET id = id;
    DELETE FROM cases;
$$;
CALL exercise();
ALTER TABLE cases REPLICA IDENTITY FULL;
CALL exercise();
ALTER TABLE cases REPLICA IDENTITY USING INDEX by_number;
CALL exercise();

BEGIN;
ALTER TABLE cases REPLICA IDENTITY DEFAULT;
CALL exercise();
ALTER TABLE cases DROP CONSTRAINT cases_pkey, ADD PRIMARY KEY (court, id);
CALL exercise();
COMMIT;

REINDEX TABLE CONCURRENTLY cases;
CALL exercise();

-- A table that is published with no identity takes only inserts.
ALTER TABLE cases REPLICA IDENTITY NOTHING;
INSERT INTO cases VALUES (3, 'civil', 419, NULL);
ALTER TABLE cases REPLICA IDENTITY USING INDEX by_number;
DROP INDEX by_number;
INSERT INTO cases VALUES (4, 'civil', 420, NULL);
CREATE TABLE deferred (id int PRIMARY KEY DEFERRABLE);
INSERT INTO deferred VALUES (1);

TRUNCATE cases;
ALTER PUBLICATION everything SET (publish = 'insert, truncate');
CALL exercise();
ALTER TABLE cases REPLICA IDENTITY NOTHING;
CALL exercise();
UPDATE deferred SET id = 2;
DELETE FROM deferred;
ALTER PUBLICATION everything SET (publish = 'insert, update, delete, truncate');
