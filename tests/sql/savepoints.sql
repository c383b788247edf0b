-- Subtransactions and aborts, with DDL inside them.
CREATE TABLE docket (id int PRIMARY KEY, entry text);

BEGIN;
INSERT INTO docket VALUES (1, 'aborted');
ALTER TABLE docket RENAME entry TO never;
ROLLBACK;

BEGIN;
SAVEPOINT outermost;
SAVEPOINT innermost;
INSERT INTO docket VALUES (1, 'the first change is two levels down');
RELEASE innermost;
SAVEPOINT undone;
INSERT INTO docket VALUES (2, 'undone');
SAVEPOINT released;
INSERT INTO docket VALUES (3, 'released, then undone');
RELEASE released;
ROLLBACK TO undone;
INSERT INTO docket VALUES (4, 'kept');
COMMIT;

BEGIN;
ALTER TABLE docket RENAME entry TO document;
INSERT INTO docket VALUES (5, 'renamed');
SAVEPOINT s;
ALTER TABLE docket RENAME document TO paper;
ALTER TABLE docket ADD fee int DEFAULT 7;
INSERT INTO docket VALUES (6, 'undone');
ROLLBACK TO s;
INSERT INTO docket VALUES (7, 'as before the savepoint');
SAVEPOINT s;
ALTER TABLE docket ALTER id TYPE bigint;
INSERT INTO docket VALUES (8, 'in a rewritten file');
ROLLBACK TO s;
INSERT INTO docket VALUES (9, 'in the old file');
SAVEPOINT s;
TRUNCATE docket;
ROLLBACK TO s;
SAVEPOINT s;
DROP TABLE docket;
CREATE TABLE docket (other date);
INSERT INTO docket VALUES ('2031-01-01');
ROLLBACK TO s;
SAVEPOINT s;
ALTER TABLE docket ADD sealed bool DEFAULT false;
RELEASE s;
UPDATE docket SET document = 'updated' WHERE id = 1;
COMMIT;

-- The savepoint that is rolled back has written nothing itself.
BEGIN;
INSERT INTO docket VALUES (10, 'kept');
SAVEPOINT silent;
SAVEPOINT busy;
INSERT INTO docket VALUES (11, 'undone');
RELEASE busy;
ROLLBACK TO silent;
COMMIT;

-- More subtransactions than a backend caches, every third of them failing.
DO $$
BEGIN
    FOR n IN 100..300 LOOP
        BEGIN
            INSERT INTO docket VALUES (n, 'in a block');
            PERFORM 1 / (n % 3);
        EXCEPTION WHEN division_by_zero THEN
        END;
    END LOOP;
END $$;

BEGIN;
SAVEPOINT s;
INSERT INTO docket VALUES (400, 'leaves the transaction empty');
ROLLBACK TO s;
COMMIT;

-- DDL under a savepoint that writes nothing itself.
CREATE TABLE minutes (id int, entry text);
BEGIN;
INSERT INTO minutes VALUES (500, 'kept');
SAVEPOINT outer_one;
SAVEPOINT inner_one;
ALTER TABLE minutes RENAME entry TO undone;
INSERT INTO minutes VALUES (501, 'released, then undone');
RELEASE inner_one;
ROLLBACK TO outer_one;
INSERT INTO minutes VALUES (502, 'kept, under the old name');
COMMIT;
