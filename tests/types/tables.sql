-- keep(type, texts) stores each text as a value of the type: by itself, as a field of a composite
-- after one that upsets its alignment, and as an element of arrays of both.
CREATE PROCEDURE keep(type regtype, VARIADIC texts text[]) LANGUAGE plpgsql AS $$
DECLARE
    name text := (SELECT typname FROM pg_type WHERE oid = type);
    spelled text := format_type(type, -1);
BEGIN
    EXECUTE format($sql$
        CREATE TYPE in_%1$s AS (flag bool, value %2$s);
        CREATE TABLE of_%1$s (value %2$s, wrapped in_%1$s, list %2$s[], wrapped_list in_%1$s[])
    $sql$, name, spelled);
    EXECUTE format($sql$
        INSERT INTO of_%1$s
        SELECT value, wrapped, ARRAY[value, NULL::%2$s, previous], ARRAY[wrapped, wrapped]
        FROM (SELECT text::%2$s AS value, lag(text::%2$s) OVER () AS previous FROM unnest($1) text) v,
             LATERAL (SELECT (true, value)::in_%1$s AS wrapped) w
    $sql$, name, spelled) USING texts;
END $$;

CREATE FUNCTION since(major int) RETURNS bool
    RETURN current_setting('server_version_num')::int >= major * 10000;

CREATE EXTENSION citext;
CREATE EXTENSION cube;
CREATE EXTENSION hstore;
CREATE EXTENSION ltree;

CREATE TYPE ruling AS ENUM ('granted', 'in part', 'NULL', '', '"moot"');
CREATE DOMAIN page_counts AS int[];
CREATE TYPE docket AS (number int2, title text, filed timestamptz, rulings ruling[], fee numeric);
CREATE TYPE textrange AS RANGE (subtype = text, collation = "C");
CREATE TYPE int2range AS RANGE (subtype = int2);
CREATE TYPE timetzrange AS RANGE (subtype = timetz);
CREATE TYPE uuidrange AS RANGE (subtype = uuid);
CREATE TYPE docketrange AS RANGE (subtype = docket);
CREATE TYPE arrayrange AS RANGE (subtype = float8[]);

CREATE PUBLICATION everything FOR ALL TABLES WITH (publish = 'insert');
