-- Types that change between the rows that hold them. Needs tables.sql.

CREATE TYPE hearing AS (room int2, held timestamptz, note text, outcome ruling);
CREATE DOMAIN calendar AS hearing[];
CREATE TYPE hearingrange AS RANGE (subtype = hearing);
CREATE TABLE cases (id serial PRIMARY KEY, next hearing, past calendar, span hearingrange);
ALTER TABLE cases REPLICA IDENTITY FULL;

-- Each round writes the old values again, under the type as it now is.
CREATE PROCEDURE hear(latest hearing) LANGUAGE plpgsql AS $$
BEGIN
    UPDATE cases SET id = id;
    INSERT INTO cases (next, past, span)
    SELECT latest, array_agg(next ORDER BY id), hearingrange(latest, NULL) FROM cases;
END $$;

CALL hear('(1,2024-01-01,first,granted)');
ALTER TYPE hearing ADD ATTRIBUTE fee numeric;
CALL hear('(2,2024-01-02,second,in part,1.50)');
ALTER TYPE hearing DROP ATTRIBUTE held;
CALL hear('(3,third,granted,)');
ALTER TYPE ruling RENAME VALUE 'granted' TO 'so ordered';
ALTER TYPE ruling ADD VALUE 'denied' BEFORE 'in part';
CALL hear('(4,fourth,denied,4)');

BEGIN;
ALTER TYPE hearing DROP ATTRIBUTE room, DROP ATTRIBUTE note;
CALL hear('(denied,5)');
SAVEPOINT undone;
ALTER TYPE hearing DROP ATTRIBUTE fee;
CALL hear('(denied)');
ROLLBACK TO undone;
ALTER TYPE ruling RENAME VALUE 'denied' TO 'refused';
CALL hear('(refused,6)');
CREATE TYPE venue AS (county text);
ALTER TYPE hearing ADD ATTRIBUTE venue venue;
CALL hear('(refused,7,"(Dane)")');
ALTER TYPE venue ADD ATTRIBUTE branch int8;
CALL hear('(refused,8,"(""Fond du Lac"",2)")');
COMMIT;

ALTER TYPE hearing DROP ATTRIBUTE outcome, DROP ATTRIBUTE fee, DROP ATTRIBUTE venue;
CALL hear('()');

-- A table's row type has the table's fast defaults, also in values that predate the column.
CREATE TABLE courts (name text);
INSERT INTO courts VALUES ('Dane');
ALTER TABLE courts ADD branches int2[] DEFAULT '{1,2}', ADD seat text DEFAULT 'the square';
CREATE TABLE snapshots AS SELECT courts AS court FROM courts;
ALTER TABLE courts ADD opened date;
INSERT INTO snapshots SELECT court FROM snapshots UNION ALL SELECT courts FROM courts;
ALTER TABLE courts DROP branches;
INSERT INTO snapshots SELECT court FROM snapshots;
