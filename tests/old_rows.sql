-- The same changes on every run. The function `keep` is called on each new table.
CREATE FUNCTION noise(seed int, hashes int) RETURNS text LANGUAGE sql
RETURN (SELECT string_agg(md5((seed * n)::text), '' ORDER BY n) FROM generate_series(1, hashes) n);
CREATE TABLE cases (id int PRIMARY KEY, stage text, fee numeric); SELECT keep('cases');
CREATE TABLE notes (id int, note text); SELECT keep('notes');
CREATE TABLE scans (id int PRIMARY KEY, scan text); SELECT keep('scans');
INSERT INTO cases SELECT n, 'filed ' || repeat('x', n % 90), n FROM generate_series(1, 600) n;
COPY notes FROM stdin;
1	first
2	\N
\.
UPDATE cases SET fee = fee + 1 WHERE id % 3 = 0;
UPDATE cases SET id = -id WHERE id % 50 = 0;
-- step
CHECKPOINT;
COPY notes FROM stdin;
3	onto an imaged page
\.
UPDATE notes SET note = 'amended' WHERE id < 3;
DELETE FROM notes WHERE id = 2;
INSERT INTO cases SELECT n, 'again', 0 FROM generate_series(598, 603) n
ON CONFLICT (id) DO UPDATE SET stage = excluded.stage;
INSERT INTO scans SELECT n, noise(n, 400) FROM generate_series(1, 3) n;
CHECKPOINT;
UPDATE scans SET scan = noise(9, 300) WHERE id = 1;
DELETE FROM scans WHERE id = 2;
VACUUM cases;
-- step
UPDATE cases SET stage = 'heard' WHERE id BETWEEN 100 AND 160;
BEGIN;
ALTER TABLE cases RENAME fee TO costs;
ALTER TABLE cases ADD sealed bool DEFAULT false;
CREATE TYPE verdict AS ENUM ('granted');
CREATE TABLE rulings (id int PRIMARY KEY, ruling verdict); SELECT keep('rulings');
SAVEPOINT a;
INSERT INTO rulings VALUES (1, 'granted');
UPDATE cases SET costs = 0 WHERE id = 1;
SAVEPOINT b;
ALTER TABLE cases DROP stage;
DELETE FROM cases WHERE id = 2;
ROLLBACK TO b;
DELETE FROM cases WHERE id = 4;
RELEASE a;
SELECT pg_logical_emit_message(true, 'docket', 'between');
UPDATE rulings SET id = 2;
COMMIT;
DO $$ BEGIN FOR n IN 1..1500 LOOP
    INSERT INTO notes VALUES (n, 'outside');
    BEGIN
        INSERT INTO notes VALUES (n, repeat('inside ', 10));
        PERFORM 1 / (n % 7);
    EXCEPTION WHEN division_by_zero THEN END;
END LOOP; END $$;
BEGIN;
UPDATE cases SET costs = 7 WHERE id = 7;
SAVEPOINT s;
ALTER TABLE rulings ADD day date;
INSERT INTO rulings VALUES (3, 'granted', '2031-03-04');
PREPARE TRANSACTION 'ruling';
-- step
COMMIT PREPARED 'ruling';
UPDATE cases SET costs = 8 WHERE id BETWEEN 100 AND 110;
VACUUM FULL cases;
DELETE FROM cases WHERE id BETWEEN 10 AND 20;
ALTER TABLE cases ALTER costs TYPE text;
UPDATE cases SET costs = 'waived' WHERE id BETWEEN 30 AND 40;
VACUUM FULL scans;
UPDATE scans SET scan = noise(5, 300) WHERE id = 3;
DELETE FROM scans;
CHECKPOINT;
BEGIN;
ALTER TABLE notes RENAME note TO remark;
SAVEPOINT s;
UPDATE notes SET remark = 'struck' WHERE id = 1;
COMMIT;
BEGIN;
TRUNCATE scans;
SAVEPOINT s;
DROP TABLE scans;
RELEASE s;
TRUNCATE notes;
COMMIT;
TRUNCATE notes, rulings;
BEGIN;
CREATE TABLE drafts (id int PRIMARY KEY); SELECT keep('drafts');
INSERT INTO drafts VALUES (1);
TRUNCATE drafts;
INSERT INTO drafts VALUES (2);
COMMIT;
DELETE FROM cases;
VACUUM cases;
