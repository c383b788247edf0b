-- The corners of each type. Needs tables.sql.

CALL keep('bool', 't', 'f', NULL);
CALL keep('int2', '0', '-32768', '32767');
CALL keep('int4', '0', '-2147483648', '2147483647');
CALL keep('int8', '0', '-9223372036854775808', '9223372036854775807');
CALL keep('float4', '0', '-0', 'NaN', '-NaN', 'Infinity', '-Infinity', '1e-45', '1.17549435e-38',
    '3.4028235e38', '0.0001', '0.000099999', '999999.94', '1e6', '100000', '16777216', '33554448',
    '8.999999e9', '3e10');
CALL keep('float8', '0', '-0', 'NaN', '-NaN', 'Infinity', '-Infinity', '5e-324', '0.1', '1e23',
    '2.2250738585072014e-308', '1.7976931348623157e308', '0.0001', '0.00009999999999999999',
    '999999999999999.9', '1e15', '9007199254740992', '9007199254740994', '1e22', '-1.5e300');
CALL keep('numeric', '0', '0.000', '-0.00001', 'NaN', 'Infinity', '-Infinity', '10000', '9999.9999',
    '1e-63', '1e-64', '1e252', '1e256', '-1e-260', '1e131071', '1e-16383', '100000001.00010000');
CALL keep('money', '0', '-0.01', '999.99', '1000', '-92233720368547758.08', '92233720368547758.07');

CALL keep('text', '', ' ', 'NULL', 'null', 'nulls', '"', '\', '""\\', '{', '}', '(', ')', '[', ']',
    ',', ';', '''', E'\t', E'\n', E'\013', E'\f', E'\r', E'\001', U&'\00A0', U&'\0085', '§ 802.06',
    repeat('x', 126), repeat('x', 127), repeat('"sealed" ', 2000));
CALL keep('varchar', '', 'a ');
CALL keep('bpchar', '', 'a  ');
CALL keep('name', '', 'a b', repeat('n', 63));
CALL keep('"char"', '', 'a', '\', ' ');
CALL keep('refcursor', '', '<unnamed portal 1>');
CALL keep('bytea', '', '\x00', '\x09afff', repeat('ab', 5000));
CALL keep('bit', '', '0', '10000001', '101010101');
CALL keep('varbit', '', '1', '0000000', repeat('110', 100));
CALL keep('uuid', '00000000-0000-0000-0000-000000000000', '0123ABCD-4567-89ef-a0b1-c2d3e4f5ffff');

CALL keep('date', 'infinity', '-infinity', '4714-11-24 BC', '0001-12-31 BC', '0001-02-29 BC',
    '0001-01-01', '1582-10-10', '1900-02-28', '1900-03-01', '1999-12-31', '2000-02-29',
    '9999-12-31', '10000-01-01', '5874897-12-31');
CALL keep('time', '00:00', '24:00', '23:59:59.999999', '00:00:00.000001', '10:10:10.1');
CALL keep('timetz', '00:00+00', '24:00-15:59:59', '12:00+15:59', '12:00:00.5+01:00:01',
    '12:00-00:00:01', '12:00-00:30');
CALL keep('timestamp', 'infinity', '-infinity', '4714-11-24 BC', '1999-12-31 23:59:59.999999',
    '2000-01-01', '0001-12-31 23:59:59.5 BC', '294276-12-31 23:59:59.999999');
CALL keep('timestamptz', 'infinity', '-infinity', '4714-11-24 00:00+00 BC', '0001-01-01 00:00+01',
    '1848-05-29 12:00 America/Chicago', '294276-12-31 23:59:59.999999+00');
CALL keep('interval', '0', '1 year', '-1 year', '1 mon', '-1 mon', '1 day', '-1 day', '13 mons',
    '-1 mon 1 day -1 us', '1 mon -1 day 1 us', '-1 year 1 hour', '-1 mon 1 day 1 hour', '100 hours',
    '-0.5 s', '2147483647 mons 2147483647 days', '-2147483648 mons -2147483648 days',
    '2147483647 hours', CASE WHEN since(15) THEN '-9223372036854775807 us' END,
    CASE WHEN since(17) THEN 'infinity' END, CASE WHEN since(17) THEN '-infinity' END,
    CASE WHEN since(15) THEN '2147483647 mons 2147483647 days 9223372036854775807 us' END);

CALL keep('json', 'null', ' { "a" : 1e2,"a":"\u0000" } ');
SELECT jsonb_object_agg(n, ARRAY[n]) AS wide_object FROM generate_series(1, 100) n \gset
CALL keep('jsonb', 'null', 'true', 'false', '""', '1e-20', '-0.0', '[]', '{}', '[[]]', '[{}, [], 1]',
    '"\b\f\n\r\t\u0001\u001f\u007f\"\\/§"', '{"bb": [1.50, "a", {"": null}], "a": {"c": 1e100}}',
    :'wide_object', '[' || repeat('"odd", 1, ', 40) || '{}]',
    repeat('[{"a":', 1000) || '1' || repeat('}]', 1000));
CALL keep('jsonpath', '$', 'strict $.a.*[*].**', '$."a\"b"."§"', '$var + $"two words"', 'null', '""',
    '$.**{2}.**{last}.**{1 to last}.**{last to 3}.**{0 to 0}.**{2 to 5}', '$[0, 1 to last - 1, last]',
    '(1).type()', '(-1.5e3).abs()', '(1 + 2).floor().ceiling().double().size().keyvalue()',
    '1 - (2 - 3) * -$ / +$.a % (4 * 5)', '-(-$)', '(-$).a', 'true.type()', '"a".size()',
    '$ ? (@ == 1 || @ != 2 && !(@ < 3) && (@ > 4 || @ <= 5) || (@ >= false) is unknown)',
    '$ ? (exists(@.a) && @ starts with "x" && @ starts with $y)', '($ == 1).type()',
    '$ like_regex "a\\d"', '$ ? (@ + 1 like_regex "" flag "ismq" || @ like_regex "a" flag "xq")',
    '($ like_regex "a").type()', '$.datetime().datetime("HH24")', '$' || repeat(' + $.a', 1000),
    CASE WHEN since(17) THEN '$.bigint().boolean().date().integer().number().string()' END,
    CASE WHEN since(17) THEN '$.decimal().decimal(4).decimal(+4, -2).time().time(1).time_tz()' END,
    CASE WHEN since(17) THEN '$.time_tz(2).timestamp().timestamp(3).timestamp_tz().timestamp_tz(4)' END);
CALL keep('xml', '', 'text', E'\n<a/>', E'\n\n<a/>', '<?xml version="1.0"?><a/>',
    E'<?xml version="1.0" encoding="LATIN1"?>\n<a>§</a>', E'<?xml version="1.1"?>\n<a/>',
    E'<?xml\tversion = ''1.0''\r\nencoding=''UTF-8'' standalone=''yes'' ?>\n<a/>',
    '<?xml version="1.0" standalone="no"?><a/>', '<?xml version=""?>', '<?xml-stylesheet href="a"?><a/>');

CALL keep('point', '(0,-0)', '(NaN,Infinity)', '(1e300,-1.5)');
CALL keep('line', '{1,-1,0}', '{0,1e-5,NaN}');
CALL keep('lseg', '[(0,0),(1.5,-Infinity)]');
CALL keep('box', '(0,0),(1,1)', '(3,-1),(1,2)');
CALL keep('path', '[(0,0)]', '((0,0),(1,1),(2,0.5))', '[(0,0),(1,1)]');
CALL keep('polygon', '((0,0))', '((0,0),(1,1),(2,0.5))');
CALL keep('circle', '<(0,0),0>', '<(1.5,-2),NaN>');
CALL keep('inet', '0.0.0.0/0', '192.0.2.1', '192.0.2.1/24', '::', '::/0', '::1', '::2', '::1:0', '1::',
    '::192.0.2.1', '::ffff:192.0.2.1/120', '::ffff:0:0', '::fffe:1:1', '1:0:2:0:3:0:4:0',
    '1:0:0:2:0:0:3:4', '1:0:0:2:0:0:0:3', '2001:DB8::ABCD/64');
CALL keep('cidr', '0.0.0.0/0', '10/8', '192.0.2.1', '::', '2001:db8::/32', '::ffff:192.0.2.0/120');
CALL keep('macaddr', '00:00:00:00:00:00', '08:00:2B:01:02:FF');
CALL keep('macaddr8', '08:00:2B:01:02:03', 'ff:00:2b:01:02:03:04:05');

CALL keep('tsvector', '', 'a', $$'it''s' 'a\\b' 'a b' §$$, 'a:1A,2B,3C,4D,16383 bb:7 ccc', repeat('x', 2046));
CALL keep('tsquery', '', 'a', $$'it''s':* & 'a\\b':ABCD | c:*BD$$, '!!a', '!(a & b)', '(a | b) & (c | d)',
    'a & (b & c)', 'a <-> b <-> c', 'a <-> (b <2> c)', '(a & b) <0> !c', 'a <16384> b',
    repeat('a & (', 30) || 'b' || repeat(')', 30));

CALL keep('oid', '0', '4294967295');
CALL keep('xid', '0', '4294967295');
CALL keep('cid', '0', '4294967295');
CALL keep('xid8', '0', '18446744073709551615');
CALL keep('tid', '(0,0)', '(65536,1)', '(4294967295,65535)');
CALL keep('pg_lsn', '0/0', '16/B374D848', 'FFFFFFFF/1');
CALL keep('pg_snapshot', '1:1:', '10:20:10,14,15', '10:9223372036854775807:4294967296');
CALL keep('txid_snapshot', '1:1:', '10:20:10,14,15');
CALL keep('int2vector', '', '1', '-32768 0 32767');
CALL keep('oidvector', '', '0 4294967295');
CREATE TABLE of_empty_dimension (list oid[]);
INSERT INTO of_empty_dimension VALUES (''::oidvector::oid[]);

CALL keep('ruling', 'granted', 'in part', 'NULL', '', '"moot"');
CALL keep('page_counts', '{}', '{NULL}', '{1,2,3,4,5,6,7,8,NULL}', '{{1,2},{3,NULL}}', '[0:1]={1,2}',
    '[1:1][-2147483648:-2147483647]={{1,2}}', '[2147483645:2147483646]={1,2}',
    '{{{{{{1},{2}}},{{{3},{4}}}}}}');
CALL keep('docket', '(,,,,)', '(1,"",infinity,{},NaN)', '(1,"a ""b"" \\",2024-01-01,"{""in part"",NULL}",1.50)');
CALL keep('int4range', 'empty', '(,)', '[1,)', '(,1]', '[-2147483648,2147483647)');
CALL keep('int8range', '[1,9223372036854775807)', '(,0)');
CALL keep('numrange', '(1.0,1.00000]', '[-Infinity,NaN]', '[1e300,1e301)');
CALL keep('daterange', '[-infinity,infinity]', '["0044-03-15 BC",2000-01-01)');
CALL keep('tsrange', '[2024-01-01,2024-01-01]');
CALL keep('tstzrange', '(2024-01-01,infinity)');
CALL keep('textrange', '["",""]', '["(",")"]', '("\"","\\")', '["[","]"]', '[a,"' || repeat('b ', 3000) || '")');
CALL keep('docketrange', '["(1,a b,,{},)","(2,,,,)")');
CALL keep('arrayrange', '["{1,2}","{1,3}")', '[{},"{' || repeat('1.5,', 40) || 'NULL}")');
CALL keep('int4multirange', '{}', '{(,)}', '{(,1),[3,4),[6,7),[9,10),[12,13),[15,)}');
CALL keep('int8multirange', '{[1,2)}', '{[1,2),[3,4)}');
CALL keep('nummultirange', '{(,1.5),(1.5,1e300]}');
CALL keep('datemultirange', '{[2024-01-01,2024-02-01),[2025-01-01,)}');
CALL keep('tsmultirange', '{(,2024-01-01),(2024-01-01,)}');
CALL keep('tstzmultirange', '{[2024-01-01,2024-01-01]}');

CALL keep('citext', '', 'Circuit Court');
CALL keep('cube', '()', '(1)', '(1,2),(1,2)', '(0),(-0)', '(NaN),(NaN)', '(1,2,3),(-1e300,0.5,Infinity)');
CALL keep('hstore', '', 'a=>NULL', '""=>"", "\""=>"\\", NULL=>"NULL", "a b"=>§');
CALL keep('ltree', '', 'a', 'circuit.dane.branch_12', 'sixsix.sevense.' || repeat('x', 255));
CALL keep('lquery', '*', 'a', '!a|b*@%.eighteig|c%', '*{0}.*{2}.*{2,}.*{,3}.*{2,3}.*{65535}',
    'a{,}.b{0}.c{1}.!d{2,}.e{,3}.f|g{2,3}');
CALL keep('ltxtquery', 'a', 'a%@* & !b', '!!a', '!(a | b)', '!(a & b)', 'a | b | c', 'a & (b | c) & (d & e)');

SELECT since(19) AS since_19 \gset
\if :since_19
CALL keep('oid8', '0', '4294967296', '18446744073709551615');
INSERT INTO of_jsonpath (value) VALUES ('$.replace("a", "\"").lower().upper().initcap().split_part("b", -1)'),
    ('$.ltrim().ltrim("a").rtrim().rtrim("b").btrim().btrim("c")');
\endif

-- Values that no text gives.
CREATE TABLE signed_nans AS
    SELECT -'NaN'::float4 AS small, nan, ARRAY[[1, nan], ['NaN'::float8, NULL]] AS list, point(nan, 1), cube(nan),
           cube('{1}'::float8[], '{1}'::float8[]) AS corners, polygon(box(point(0, 0), point(1, nan))), path(polygon(box(point(0, 0), point(1, nan))))
    FROM (SELECT -'NaN'::float8 AS nan) given;
CREATE TABLE spare_bitmaps (list int[], lists page_counts[]);
DO $$DECLARE list int[] := '{1,NULL}'; BEGIN
    list[2] := 2;
    INSERT INTO spare_bitmaps VALUES (list, ARRAY['{3}'::page_counts, list::page_counts]);
END$$;
CREATE TABLE high_chars AS SELECT n::"char" FROM generate_series(-128, 127) n;
CREATE TABLE trees AS SELECT ev_action FROM pg_rewrite WHERE ev_class = 'pg_roles'::regclass;
CREATE TABLE correlated AS SELECT n % 7 a, n % 3 b, n % 21 c, n / 50 d FROM generate_series(1, 300) n;
CREATE STATISTICS correlation ON a, b, c, d, (a + b) FROM correlated;
ANALYZE correlated;
CREATE TABLE statistics AS SELECT stxdndistinct, stxddependencies, stxdmcv FROM pg_statistic_ext_data;

-- A composite keeps a field as the table stored it: compressed, or with a short header.
CREATE TABLE filings (kind text, body text, pages int[], term textrange);
INSERT INTO filings VALUES
    ('brief', repeat('whereas ', 1000), array_fill(7, '{2000}'), textrange('a', repeat('b', 9000))),
    ('order', 'so ordered', '{1}', '[a,b)');
CREATE TABLE bundles AS SELECT f AS filing, ARRAY[f, f] AS copies, ARRAY[body, kind] AS texts FROM filings f;
