-- Whether a statement may reach a function that can write and has an exception handler.
-- $1 is its `Effects::names`. Arrays keep the planner's estimates below `jit_above_cost`.
WITH RECURSIVE
given AS (SELECT string_to_array($1, chr(1)) AS names),
callable AS MATERIALIZED (
    SELECT array_agg(oid) AS ids, array_agg(name::text) AS names FROM (
        SELECT oid, proname FROM pg_catalog.pg_proc
        UNION ALL SELECT oid, relname FROM pg_catalog.pg_class WHERE relkind = 'v'
        UNION ALL SELECT oid, oprname FROM pg_catalog.pg_operator) objects (oid, name)
    WHERE oid >= 16384),
reached (id) AS (
    SELECT unnest(ARRAY(
        -- A function of a row may be written as if it were a column.
        SELECT oid FROM pg_catalog.pg_proc WHERE proname = ANY (names::name[]) AND oid >= 16384
            AND ('(' || proname = ANY (names) OR '.' || proname = ANY (names) AND proargtypes[0] >= 16384)
        UNION ALL SELECT oid FROM pg_catalog.pg_class WHERE relname = ANY (names::name[]) AND relkind = 'v' AND oid >= 16384
        UNION ALL SELECT oid FROM pg_catalog.pg_operator WHERE oid >= 16384 AND strpos($1, oprname) > 0
        UNION ALL SELECT id FROM callable, unnest(ids, callable.names) c (id, name)
            WHERE chr(2) = ANY (given.names) AND name ~ '[^ -~]'))
    FROM given
    UNION SELECT next FROM reached, LATERAL (
        SELECT oid FROM pg_catalog.pg_rewrite WHERE ev_class = id AND ev_type = '1'
            AND (SELECT relkind FROM pg_catalog.pg_class WHERE oid = id) = 'v'
        UNION ALL SELECT refobjid FROM pg_catalog.pg_depend WHERE objid = id AND refobjid >= 16384
            AND classid = ANY ('{pg_catalog.pg_proc, pg_catalog.pg_operator, pg_catalog.pg_rewrite}'::regclass[])
        -- A quoted body has no dependencies.
        UNION ALL SELECT unnest(ARRAY(
            SELECT c.id FROM callable, unnest(ids, names) c (id, name)
            WHERE CASE WHEN strpos(source, lower(name)) = 0 THEN false WHEN name ~ E'\\W' THEN true
                ELSE source ~ (E'\\m' || lower(name) || E'\\M') END))
        FROM (SELECT lower(prosrc) FROM pg_catalog.pg_proc WHERE oid = id AND prolang > 13 OFFSET 0) body (source)
    ) step (next))
SELECT EXISTS (SELECT FROM reached WHERE (
    SELECT provolatile = 'v' AND prosrc ~* E'\\mexception\\M.*\\mwhen\\M' FROM pg_catalog.pg_proc WHERE oid = id))
