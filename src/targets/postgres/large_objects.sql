CREATE TABLE waltee.large_objects (
    source text, oid oid, target text, whole boolean NOT NULL,
    PRIMARY KEY (source, oid, target));

CREATE TABLE waltee.large_object_pages (
    target text, source text, oid oid, pageno integer, data bytea NOT NULL,
    PRIMARY KEY (target, source, oid, pageno)) WITH (toast_tuple_target = 8160);

CREATE TABLE waltee.large_object_copies (
    target text, source text, database text NOT NULL, next_oid oid, next_page integer NOT NULL,
    PRIMARY KEY (target, source));

CREATE FUNCTION waltee.lo_get(source text, oid oid, "offset" bigint, length integer) RETURNS bytea
LANGUAGE plpgsql STABLE STRICT SET search_path = pg_catalog SET jit = off AS $$
DECLARE
    holder text;
    is_known boolean;
    databases bigint;
    stop bigint;
    zeros constant bytea := decode(repeat('00', 2048), 'hex');
BEGIN
    IF "offset" < 0 OR length < 0 THEN
        RAISE invalid_parameter_value USING MESSAGE = 'offset and length must not be negative';
    END IF;
    SELECT min(o.target) FILTER (WHERE o.whole), count(*) > 0, count(DISTINCT c.database)
        INTO holder, is_known, databases
        FROM waltee.large_objects o LEFT JOIN waltee.large_object_copies c USING (target, source)
        WHERE o.source = lo_get.source AND o.oid = lo_get.oid;
    IF databases > 1 THEN
        RAISE 'large object % is in several databases of source %', oid, source
            USING ERRCODE = 'cardinality_violation', HINT = 'Mirror each into a database of its own.';
    ELSIF holder IS NULL AND (is_known OR EXISTS (SELECT FROM waltee.large_object_copies c
            WHERE c.source = lo_get.source AND c.next_oid <= lo_get.oid)) THEN
        RAISE 'large object % of source % has not been copied', oid, source
            USING ERRCODE = 'object_not_in_prerequisite_state',
                HINT = 'If the source has large_objects = true, wait for the copy that waltee status shows, or run waltee target verify --repair.';
    ELSIF holder IS NULL THEN
        RETURN NULL;
    END IF;
    SELECT p.pageno * 2048::bigint + octet_length(p.data) INTO stop FROM waltee.large_object_pages p
        WHERE (p.target, p.source, p.oid) = (holder, lo_get.source, lo_get.oid)
        ORDER BY p.pageno DESC LIMIT 1;
    IF stop IS NULL OR stop <= "offset" OR length = 0 THEN
        RETURN '';
    END IF;
    stop := least(stop, "offset" + length);
    -- A page that is missing or short is a hole, which reads as zeros.
    RETURN (SELECT substr(string_agg(coalesce((SELECT overlay(zeros PLACING p.data FROM 1) FROM waltee.large_object_pages p
                WHERE (p.target, p.source, p.oid, p.pageno) = (holder, lo_get.source, lo_get.oid, n)), zeros), '' ORDER BY n),
            ("offset" % 2048)::integer + 1, (stop - "offset")::integer)
        FROM generate_series(("offset" / 2048)::integer, ((stop - 1) / 2048)::integer) n);
END $$;

CREATE FUNCTION waltee.lo_get(source text, oid oid) RETURNS bytea
LANGUAGE sql STABLE STRICT AS 'SELECT waltee.lo_get($1, $2, 0, 2147483647)';
