-- Updates and deletes with no replica identity, which a publication would forbid.
CREATE TABLE heap (id int);
CREATE TABLE nothing (id int PRIMARY KEY);
ALTER TABLE nothing REPLICA IDENTITY NOTHING;
CREATE TABLE deferred (id int PRIMARY KEY DEFERRABLE);
INSERT INTO heap VALUES (1);
UPDATE heap SET id = 2;
DELETE FROM heap;
INSERT INTO nothing VALUES (1);
UPDATE nothing SET id = 2;
DELETE FROM nothing;
INSERT INTO deferred VALUES (1);
UPDATE deferred SET id = 2;
DELETE FROM deferred;
