-- :count random values of each type, from :seed. Needs tables.sql.

SELECT setseed(:seed), set_config('test.count', :'count', false);

CREATE FUNCTION below(limit_ int8) RETURNS int8 RETURN floor(random() * limit_);
CREATE FUNCTION within(least_ int8, most int8) RETURNS int8 RETURN least_ + below(most - least_ + 1);
CREATE FUNCTION pick(VARIADIC choices text[]) RETURNS text RETURN choices[1 + below(cardinality(choices))];

CREATE FUNCTION chars(alphabet text, length int8) RETURNS text RETURN (
    SELECT coalesce(string_agg(substr(alphabet, 1 + below(char_length(alphabet))::int, 1), ''), '')
    FROM generate_series(1, length));
CREATE FUNCTION hex(length int8) RETURNS text RETURN chars('0123456789abcdef', length);
CREATE FUNCTION digits(most int) RETURNS text RETURN chars('000123456789', within(1, most));
CREATE FUNCTION word() RETURNS text RETURN chars('abcXYZ_09', within(1, 18));
CREATE FUNCTION prose() RETURNS text
    RETURN chars(E'abcdefNUL \t\n\001"\'\\,;(){}[]§€', below(pick('3', '3', '12', '200')::int));

-- A number of any size that fits in so many bits.
CREATE FUNCTION signed(bits int) RETURNS int8
    RETURN ('x' || hex(16))::bit(64)::int8 >> within(64 - bits, 63)::int;
-- Any bits, few digits, or an integer so large that it can lie halfway between two floats.
CREATE FUNCTION float_text(digits int, exponent int) RETURNS text RETURN pick('', '-') || pick(
    within(1, 9) || '.' || digits(digits + 3) || 'e' || within(-exponent, exponent),
    within(1, 9) || '.' || digits(digits + 3) || 'e' || within(-6, digits + 3),
    within(1, 9) || '.' || digits(digits) || 'e' || within(digits, 37),
    (2::float8 ^ within(-3 * exponent, 3 * exponent))::text);
CREATE FUNCTION double() RETURNS text RETURN float_text(15, 307);
CREATE FUNCTION pair() RETURNS text RETURN format('(%s,%s)', float_text(6, 37), float_text(6, 37));
CREATE FUNCTION decimal_text() RETURNS text
    RETURN pick('', '-') || digits(20) || pick('', '.' || digits(20)) || pick('', '', 'e' || within(-300, 300));
CREATE FUNCTION moment() RETURNS timestamp RETURN '2000-01-01'::timestamp
    + pick(within(-40000, 40000)::text, within(-2451545, 106751000)::text)::int * interval '1 day'
    + round(random()::numeric * 86399, below(7)::int) * interval '1 second';
CREATE FUNCTION ipv6() RETURNS text RETURN (
    SELECT string_agg(pick('0', '0', '0', '0', 'ffff', hex(within(1, 4))), ':') FROM generate_series(1, 8));

-- Evaluates an expression several times over, and joins the results.
CREATE FUNCTION several(expression text, separator text, times int8) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    joined text;
BEGIN
    EXECUTE format('SELECT string_agg((%s)::text, $1) FROM generate_series(1, $2)', expression)
        INTO joined USING separator, times;
    RETURN coalesce(joined, '');
END $$;

CREATE FUNCTION document(depth int) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    child text := format('document(%s)', depth - 1);
    size int := below(CASE depth WHEN 1 THEN 40 ELSE 4 END);
BEGIN
    RETURN CASE below(CASE depth WHEN 0 THEN 3 ELSE 7 END)
        WHEN 0 THEN pick('null', 'true', 'false')
        WHEN 1 THEN decimal_text()::numeric::text
        WHEN 2 THEN to_json(prose())::text
        WHEN 3 THEN '[' || several(child, ',', size) || ']'
        WHEN 4 THEN '[' || several(child, ',', size) || ']'
        ELSE '{' || several($e$to_json(prose()) || ':' || $e$ || child, ',', size) || '}'
    END;
END $$;

-- A sentence of a grammar, in which each <name> stands for one of the choices under that key. The
-- first choice must lead to an end.
CREATE FUNCTION sentence(grammar jsonb, symbol text, depth int) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    choices jsonb := grammar -> symbol;
    result text := choices ->> below(CASE WHEN depth > 0 THEN jsonb_array_length(choices) ELSE 1 END)::int;
BEGIN
    LOOP
        symbol := substring(result FROM '<([a-z]+)>');
        EXIT WHEN symbol IS NULL;
        result := overlay(result
            PLACING CASE symbol WHEN 'word' THEN word() ELSE sentence(grammar, symbol, depth - 1) END
            FROM strpos(result, '<' || symbol || '>') FOR length(symbol) + 2);
    END LOOP;
    RETURN result;
END $$;

CREATE FUNCTION random_docket() RETURNS docket RETURN (
    nullif(signed(16), 0), nullif(prose(), ''), moment(),
    (enum_range(NULL::ruling))[within(1, 5):within(1, 5)], decimal_text())::docket;

CREATE FUNCTION random_array() RETURNS int[] LANGUAGE plpgsql AS $$
DECLARE
    result int[] := array_agg(nullif(signed(32), 0)) FROM generate_series(1, within(1, 12));
BEGIN
    FOR dimension IN 2..within(1, 4) LOOP
        result := array_agg(result) FROM generate_series(1, within(1, 3));
    END LOOP;
    IF array_ndims(result) = 1 THEN
        result[-below(3)] := 1;
    END IF;
    RETURN result;
END $$;

CREATE PROCEDURE sample(type regtype, expression text) LANGUAGE plpgsql AS $$
DECLARE
    texts text[];
BEGIN
    EXECUTE format('SELECT array_agg((%s)::text) FROM generate_series(1, $1)', expression)
        INTO texts USING current_setting('test.count')::int;
    CALL keep(type, VARIADIC texts);
END $$;

-- Each multirange is made of ranges between neighbours among a few sorted values.
CREATE PROCEDURE sample_ranges(range regtype, expression text) LANGUAGE plpgsql AS $$
DECLARE
    type pg_range := r FROM pg_range r WHERE rngtypid = range;
BEGIN
    EXECUTE format($sql$
        CREATE FUNCTION some_%1$s(count int8) RETURNS SETOF %1$s BEGIN ATOMIC
            SELECT %1$s(lag(bound) OVER sorted, bound, pick('()', '(]', '[)', '[]'))
            FROM (SELECT (%2$s)::%3$s AS bound FROM generate_series(1, count) UNION ALL SELECT NULL) bounds
            WINDOW sorted AS (ORDER BY bound %4$s);
        END
    $sql$, range, expression, type.rngsubtype::regtype, CASE WHEN type.rngcollation > 0 THEN 'COLLATE "C"' END);
    -- Naming the outer generate_series makes a subquery run again for each row.
    CALL sample(range, format('SELECT r FROM some_%s(3 + 0 * generate_series) r ORDER BY random() LIMIT 1', range));
    CALL sample(type.rngmultitypid, format(
        'SELECT range_agg(r) FROM some_%s(below(20) + 0 * generate_series) r WHERE random() < 0.5', range));
END $$;

CALL sample('int2', 'signed(16)');
CALL sample('int4', 'signed(32)');
CALL sample('int8', 'signed(64)');
CALL sample('float4', 'float_text(6, 37)');
CALL sample('float8', 'double()');
CALL sample('numeric', 'decimal_text()');
CALL sample('money', 'signed(64) / 100.0');
CALL sample('text', 'prose()');
CALL sample('name', 'prose()');
CALL sample('bytea', $$'\x' || hex(2 * below(100))$$);
CALL sample('varbit', $$chars('01', below(70))$$);
CALL sample('uuid', 'hex(32)');
CALL sample('date', 'moment()::date');
CALL sample('time', 'moment()::time');
CALL sample('timetz', $$moment()::time || pick('+', '-') || below(16) || pick('', ':30', ':00:' || below(60))$$);
CALL sample('timestamp', 'moment()');
CALL sample('timestamptz', 'moment()');
CALL sample('interval', $$format('%s mons %s days', signed(pick('2', '31')::int), signed(pick('2', '31')::int))::interval
    + signed(pick('2', '53')::int) * interval '1 us'$$);
CALL sample('jsonb', 'document(3)');
CALL sample('jsonpath', $$sentence('{
    "path": ["<value>", "<test>", "strict <value>"],
    "value": ["$", "1.5", "\"<word>\"", "$v<word>", "null", "<value><step>", "(<value>)<step><step>", "(<test>)<step>",
        "- <value>", "+ <value>", "<value> <arithmetic> <value>", "(<value>) <arithmetic> (<value>)"],
    "step": [" .k<word>", " .*", "[*]", " .**{1 to 2}", "[<value>, <value> to last]", " ? (<test>)", " .size()"],
    "arithmetic": ["+", "-", "*", "/", "%"],
    "test": ["<value> == <value>", "<value> <= <value>", "<test> && <test>", "(<test>) && (<test>)", "<test> || <test>",
        "!(<test>)", "(<test>) is unknown", "exists(<value>)", "<value> starts with \"<word>\"",
        "<value> like_regex \"<word>\" flag \"i\""]}', 'path', 5)$$);
CALL sample('point', 'pair()');
CALL sample('box', $$pair() || ',' || pair()$$);
CALL sample('path', $$format(pick('[%s]', '(%s)'), several('pair()', ',', within(1, 9)))$$);
CALL sample('polygon', $$'(' || several('pair()', ',', within(1, 9)) || ')'$$);
CALL sample('inet', $$pick(ipv6(), ipv6() || '/' || below(129), several('below(256)', '.', 4) || '/' || below(33))$$);
CALL sample('cidr', $$network((ipv6() || '/' || below(129))::inet)$$);
CALL sample('macaddr8', 'hex(16)');
CALL sample('tsvector', $$several($e$word() || pick('', ':' || several($p$within(1, 16383) || pick('', 'A', 'B', 'C')$p$,
    ',', within(1, 4)))$e$, ' ', below(9))$$);
CALL sample('tsquery', $$sentence('{"query": ["<word>", "<word>:*AC", "!<query>", "!(<query>)", "<query> <operator> <query>",
    "(<query>) <operator> (<query>)"], "operator": ["&", "|", "<->", "<3>"]}', 'query', 5)$$);
CALL sample('pg_lsn', $$hex(within(1, 8)) || '/' || hex(within(1, 8))$$);
CALL sample('tid', $$format('(%s,%s)', below(4294967296), below(65536))$$);
CALL sample('int2vector', $$several('signed(16)', ' ', below(9))$$);
CALL sample('page_counts', 'random_array()');
CALL sample('docket', 'random_docket()');
CALL sample_ranges('int2range', 'signed(16)');
CALL sample_ranges('int8range', 'signed(60)');
CALL sample_ranges('numrange', 'decimal_text()');
CALL sample_ranges('tstzrange', 'moment()');
CALL sample_ranges('timetzrange', 'moment()::time');
CALL sample_ranges('uuidrange', 'hex(32)');
CALL sample_ranges('textrange', 'prose()');
CALL sample_ranges('docketrange', 'random_docket()');
CALL sample_ranges('arrayrange', 'random_array()');
CALL sample('cube', $$pick(pair(), pair() || ',' || pair())$$);
CALL sample('hstore', $$several($e$hstore(prose(), nullif(prose(), ''))$e$, ',', below(6))$$);
CALL sample('ltree', $$several('word()', '.', below(6))$$);
CALL sample('lquery', $$sentence('{"query": ["<level>", "<level>.<query>", "<query>.<query>"],
    "level": ["*<count>", "<label><count>", "!<label><count>"], "count": ["", "{0}", "{2,}", "{,3}", "{1,4}", "{,}"],
    "label": ["<word>", "<word>@", "<word>*%", "<label>|<label>"]}', 'query', 6)$$);
CALL sample('ltxtquery', $$sentence('{"query": ["<word>", "<word>@*", "!<query>", "!( <query> )", "<query> <operator> <query>",
    "( <query> ) <operator> ( <query> )"], "operator": ["&", "|"]}', 'query', 5)$$);
