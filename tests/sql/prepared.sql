-- Prepared transactions, which also let one connection interleave several.
CREATE TABLE cases (id int PRIMARY KEY, court text);
CREATE TABLE docket (id int PRIMARY KEY, entry text);

BEGIN;
INSERT INTO cases VALUES (1, 'prepared first, committed last');
PREPARE TRANSACTION 'first';
BEGIN;
ALTER TABLE docket RENAME entry TO document;
SAVEPOINT s;
ALTER TABLE docket ADD fee int DEFAULT 5;
INSERT INTO docket VALUES (1, 'with DDL');
PREPARE TRANSACTION 'second';
INSERT INTO cases VALUES (2, 'in between');
CHECKPOINT;
COMMIT PREPARED 'second';
INSERT INTO docket VALUES (2, 'sees the DDL');
COMMIT PREPARED 'first';

BEGIN;
ALTER TABLE docket ALTER fee TYPE text;
INSERT INTO docket VALUES (3, 'rolled back', 'none');
PREPARE TRANSACTION 'third';
ROLLBACK PREPARED 'third';
INSERT INTO docket VALUES (4, 'does not see the DDL');

BEGIN;
PREPARE TRANSACTION 'empty';
COMMIT PREPARED 'empty';
