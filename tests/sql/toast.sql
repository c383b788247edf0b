-- Values that are compressed, stored out of line, or both.
CREATE FUNCTION noise(hashes int) RETURNS text LANGUAGE sql
RETURN (SELECT string_agg(md5(n::text), '') FROM generate_series(1, hashes) n);
CREATE TABLE filings (id int PRIMARY KEY, title text, body text, scan bytea);
ALTER TABLE filings ALTER scan SET STORAGE EXTERNAL;
CREATE PROCEDURE exercise() LANGUAGE sql AS $$
    INSERT INTO filings VALUES
        (1, 'compressed inline', repeat('whereas ', 1000), NULL),
        (2, 'out of line', noise(200), noise(100)::bytea),
        (3, 'compressed out of line', repeat(noise(10), 2000), NULL);
    UPDATE filings SET title = 'the rest is unchanged';
    UPDATE filings SET body = body || '.' WHERE id = 2;
    INSERT INTO filings VALUES (2, 'upsert', noise(150)), (4, 'upsert', noise(160))
    ON CONFLICT (id) DO UPDATE SET body = excluded.body;
    INSERT INTO filings SELECT id + 10, title, body, scan FROM filings;
    DELETE FROM filings;
$$;
CALL exercise();
ALTER TABLE filings REPLICA IDENTITY FULL;
CALL exercise();

SELECT 'lz4' = ANY (enumvals) AS has_lz4 FROM pg_settings WHERE name = 'default_toast_compression' \gset
\if :has_lz4
ALTER TABLE filings ALTER body SET COMPRESSION lz4;
CALL exercise();
\endif

-- COPY writes the chunks of several rows before any of the rows.
ALTER TABLE filings ALTER body SET DEFAULT noise(120);
COPY filings (id) FROM STDIN;
1
2
3
\.

-- A rewrite keeps the ids of values, in new files.
VACUUM FULL filings;
UPDATE filings SET title = 'after a rewrite' WHERE id = 1;
BEGIN;
INSERT INTO filings VALUES (4, 'before');
ALTER TABLE filings ALTER id TYPE bigint;
INSERT INTO filings VALUES (5, 'after');
SAVEPOINT s;
INSERT INTO filings VALUES (6, 'undone');
ROLLBACK TO s;
UPDATE filings SET body = noise(130) WHERE id = 5;
COMMIT;

-- A key that is out of line is logged with every update.
CREATE TABLE long_keys (key text PRIMARY KEY, n int);
ALTER TABLE long_keys ALTER key SET STORAGE EXTERNAL;
INSERT INTO long_keys VALUES (noise(70), 1);
UPDATE long_keys SET n = 2;
UPDATE long_keys SET key = key || 'x';
DELETE FROM long_keys;

-- The change log holds a bytea as text below 1 KiB, and as it is stored from there on.
CREATE TABLE scans (id int PRIMARY KEY, front bytea, note text, back bytea, pages bytea[]);
ALTER TABLE scans REPLICA IDENTITY FULL;
INSERT INTO scans
SELECT size, scan, NULL, reverse(noise(40))::bytea, ARRAY[scan]
FROM unnest('{0, 1023, 1024, 1025, 70000, 200000}'::int[]) size,
    substr(noise(6250)::bytea, 1, size) scan;
UPDATE scans SET note = 'seen', back = NULL;
DELETE FROM scans;

-- A table gains its TOAST table in the transaction that uses it.
CREATE TABLE late (id int);
BEGIN;
ALTER TABLE late ADD body text;
INSERT INTO late VALUES (1, noise(200));
COMMIT;
