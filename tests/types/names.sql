-- Values that store an OID and print a name. Needs tables.sql.

CREATE ROLE clerk;
CREATE ROLE "Deputy";
CREATE ROLE "user";
CREATE ROLE "the ""§"" role";
CREATE SCHEMA "Branch 2";
CREATE TABLE "Branch 2"."order" ();
CREATE FUNCTION "Branch 2".fee(int, VARIADIC text[]) RETURNS int RETURN 1;
CREATE FUNCTION "Branch 2".overloaded(ruling) RETURNS int RETURN 1;
CREATE FUNCTION "Branch 2".overloaded(varchar, timestamptz) RETURNS int RETURN 1;
CREATE OPERATOR "Branch 2".@@@ (rightarg = ruling, function = "Branch 2".overloaded);
CREATE COLLATION "Branch 2".bytes (locale = 'C');
CREATE TEXT SEARCH CONFIGURATION "Branch 2".legal (copy = english);
CREATE TEXT SEARCH DICTIONARY "Branch 2"."Terms" (template = simple);

CALL keep('regclass', 'pg_class', 'pg_class_oid_index', '"Branch 2"."order"',
    'information_schema.tables');
INSERT INTO of_regclass (value) VALUES (0), (4000000000);
CALL keep('regtype', '0', '4000000000', 'int4', 'varchar[]', '"char"', 'bpchar', 'bit', 'timetz', '"any"',
    '"Branch 2"."order"[]', 'int2vector');
CALL keep('regproc', '0', '4000000000', 'now', '"Branch 2".fee', 'abs(int)'::regprocedure::oid::text,
    '"Branch 2".overloaded(ruling)'::regprocedure::oid::text, '"current_user"');
CALL keep('regprocedure', '0', '4000000000', 'now()', 'abs(int)', '"Branch 2".fee(int, text[])',
    '"Branch 2".overloaded(varchar, timestamptz)');
CALL keep('regoper', '0', '4000000000', '||/', '+(int, int)'::regoperator::oid::text, '"Branch 2".@@@');
CALL keep('regoperator', '0', '4000000000', '+(int, int8)', '-(NONE, float8)');
CALL keep('regnamespace', '0', '4000000000', 'pg_catalog', '"Branch 2"');
CALL keep('regcollation', '0', '4000000000', '"C"', '"default"', '"Branch 2".bytes');
CALL keep('regconfig', '0', '4000000000', 'english', '"Branch 2".legal');
CALL keep('regdictionary', '0', '4000000000', 'english_stem', '"Branch 2"."Terms"');
CALL keep('regrole', '0', '4000000000', 'clerk', '"Deputy"', '"user"', '"the ""§"" role"');
-- It has no send function, so PostgreSQL fails to send an array of it in binary.
ALTER PUBLICATION everything SET (publish = '');
CALL keep('aclitem', '=/clerk', '=r/clerk', '"Deputy"=a*r*w*d*D*x*t*X*U*C*T*c*/"user"',
    '"the ""§"" role"=Ur*/"the ""§"" role"', CASE WHEN since(15) THEN 'clerk=sA*/clerk' END,
    CASE WHEN since(17) THEN 'clerk=m*/clerk' END);
INSERT INTO of_aclitem (value) VALUES (makeaclitem(4000000000, 4000000001, 'SELECT', false));
ALTER PUBLICATION everything SET (publish = 'insert');

-- A name is that of the moment, also within a transaction, and a dropped object has none.
CREATE TABLE mentions (relation regclass, function regproc, type regtype, role regrole, privilege aclitem);
INSERT INTO mentions VALUES ('"Branch 2"."order"', '"Branch 2".fee', 'ruling[]', 'clerk', 'clerk=r/clerk');
BEGIN;
ALTER SCHEMA "Branch 2" RENAME TO appeals;
ALTER ROLE clerk RENAME TO "court clerk";
UPDATE mentions SET role = role;
CREATE FUNCTION appeals.fee() RETURNS int RETURN 2;
ALTER TYPE ruling SET SCHEMA appeals;
UPDATE mentions SET role = role;
COMMIT;
DROP TABLE appeals."order";
DROP FUNCTION appeals.fee(int, text[]);
DROP ROLE "court clerk";
UPDATE mentions SET role = role;

SELECT since(19) AS since_19 \gset
\if :since_19
CREATE DATABASE "Dane county";
CALL keep('regdatabase', '-', 'postgres', '"Dane county"', '4000000000');
\endif
