-- The everyday types, and user-defined ones that change between rows.
CREATE TABLE everyday (
    b bool, i2 int2, i4 int4, i8 int8, f4 float4, f8 float8, n numeric, t text, v varchar(9), c char(5),
    by bytea, d date, ti time, tz timetz, ts timestamp, tstz timestamptz, iv interval, u uuid, j json, jb jsonb
);
INSERT INTO everyday DEFAULT VALUES;
INSERT INTO everyday VALUES
    (true, 1, 2, 3, 1.5, 0.1, 94.50, 'it''s § 802.06', 'motion', 'ab', '\x00ff', '2031-03-04', '09:30', '09:30-06',
     '2031-03-04 09:30:00.25', '2031-03-04 09:30-06', '1 year 2 days 03:04', 'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11',
     '{"a":  [1]}', '{"fee": 94.50, "tags": ["sealed", null]}'),
    (false, -32768, -2147483648, -9223372036854775808, 'NaN', '-Infinity', 'NaN', '', '', '', '', '0044-03-15 BC',
     '24:00', '00:00+15:59', 'infinity', '-infinity', '-1 month +1 second', '00000000-0000-0000-0000-000000000000',
     'null', '[]');

CREATE TYPE stage AS ENUM ('filed', 'closed');
CREATE DOMAIN case_number AS varchar(12) CHECK (VALUE <> '');
CREATE TYPE hearing AS (room int, during tsrange, stage stage);
CREATE TABLE cases (number case_number PRIMARY KEY, stages stage[], next hearing);
INSERT INTO cases VALUES ('2031-CV-0417', '{filed,NULL}', (4, '[2031-03-04 09:30,)', 'filed'));
ALTER TYPE stage ADD VALUE 'heard' BEFORE 'closed';
BEGIN;
UPDATE cases SET stages = '[0:1]={heard,closed}';
ALTER TYPE stage RENAME VALUE 'filed' TO 'opened';
ALTER TYPE hearing ADD ATTRIBUTE remote bool;
INSERT INTO cases VALUES ('2031-CV-0418', '{opened}', (5, 'empty', 'heard', true));
ALTER TYPE hearing DROP ATTRIBUTE room;
UPDATE cases SET stages = NULL;
COMMIT;
