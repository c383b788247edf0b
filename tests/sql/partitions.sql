-- Partitions with their own column order, seen as themselves and through their root.
CREATE TABLE cases (year int, id int, court text, PRIMARY KEY (year, id)) PARTITION BY RANGE (year);
CREATE TABLE cases_2030 PARTITION OF cases FOR VALUES FROM (2030) TO (2031);
CREATE TABLE cases_2031 (dropped int, court text, id int NOT NULL, year int NOT NULL);
ALTER TABLE cases_2031 DROP dropped;
INSERT INTO cases_2031 VALUES ('before it is attached', 0, 2031);
ALTER TABLE cases ATTACH PARTITION cases_2031 FOR VALUES FROM (2031) TO (2032);
CREATE TABLE cases_later PARTITION OF cases FOR VALUES FROM (2032) TO (MAXVALUE) PARTITION BY HASH (id);
CREATE TABLE cases_even PARTITION OF cases_later FOR VALUES WITH (MODULUS 2, REMAINDER 0);
CREATE TABLE cases_odd PARTITION OF cases_later FOR VALUES WITH (MODULUS 2, REMAINDER 1);
CREATE PROCEDURE exercise() LANGUAGE sql AS $$
    INSERT INTO cases VALUES (2030, 1, 'civil'), (2031, 2, 'probate'), (2040, 3, 'family');
    UPDATE cases SET court = 'appeals';
    UPDATE cases SET year = year + 1;
    DELETE FROM cases WHERE id = 1;
    TRUNCATE cases_2031;
    TRUNCATE cases;
$$;
CALL exercise();
ALTER PUBLICATION everything SET (publish_via_partition_root = true);
CALL exercise();
ALTER TABLE cases ADD fee int DEFAULT 5;
INSERT INTO cases VALUES (2031, 4, 'civil');
ALTER TABLE cases DETACH PARTITION cases_2031;
ALTER TABLE cases DETACH PARTITION cases_2030 CONCURRENTLY;
-- PostgreSQL 14 goes on publishing a detached partition as its old root until a publication changes.
SELECT 'ALTER PUBLICATION everything SET (publish_via_partition_root = true)'
WHERE current_setting('server_version_num')::int < 150000 \gexec
INSERT INTO cases_2031 VALUES ('detached', 5, 2031);
INSERT INTO cases_2030 VALUES (2030, 6, 'detached concurrently');
ALTER PUBLICATION everything SET (publish_via_partition_root = false);

CREATE TABLE papers (id int PRIMARY KEY);
CREATE TABLE sealed_papers (reason text, PRIMARY KEY (id)) INHERITS (papers);
INSERT INTO sealed_papers VALUES (1, 'by order');
UPDATE papers SET id = 2;
TRUNCATE papers;

-- Before 18 a partitioned table can be unlogged, and its partitions are logged all the same.
SELECT format('CREATE %s TABLE notices (id int PRIMARY KEY) PARTITION BY HASH (id)',
    CASE WHEN current_setting('server_version_num')::int < 180000 THEN 'UNLOGGED' END) \gexec
CREATE TABLE all_notices PARTITION OF notices FOR VALUES WITH (MODULUS 1, REMAINDER 0);
ALTER PUBLICATION everything SET (publish_via_partition_root = true);
INSERT INTO notices VALUES (1);
UPDATE notices SET id = 2;
TRUNCATE notices;
