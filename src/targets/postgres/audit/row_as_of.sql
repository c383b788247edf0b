-- waltee.row_as_of, at the end, and its parts. Where the trail cannot know, they raise no_data_found.
--
-- Entries and versions of tables are ordered by (epoch, lsn, ordinal). Commit times follow that order
-- but for a trail's disorder, which is the most that one has ever been before an earlier one's.

-- Returns the last entry between two positions and two times that has a key, or takes a row from it.
-- With wanted, it passes over the plain updates that have none of those columns.
CREATE OR REPLACE FUNCTION waltee.history_last_entry(
    trail waltee.history_trails, relation oid, sought jsonb,
    first waltee.history_position, beyond waltee.history_position,
    earliest timestamptz, latest timestamptz, wanted text[])
RETURNS waltee.history_entry LANGUAGE plpgsql STABLE
SET search_path = pg_catalog SET plan_cache_mode = force_generic_plan SET jit = off
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off AS $$
DECLARE
    entry waltee.history_entry;
BEGIN
    WITH candidates AS NOT MATERIALIZED (
        SELECT * FROM waltee.history_entries() e
        WHERE e.source = trail.source AND e.table_oid = relation AND e.committed_at BETWEEN earliest AND latest
            AND (e.epoch, e.lsn, e.ordinal) >= (first.epoch, first.lsn, first.ordinal)
            AND (beyond IS NULL OR (e.epoch, e.lsn, e.ordinal) < (beyond.epoch, beyond.lsn, beyond.ordinal))
            AND (wanted IS NULL OR e.operation <> 'update' OR e.old_key IS NOT NULL OR e.new_row IS NULL
                OR e.new_row ?| wanted OR e.old_row ?| wanted)
            AND (SELECT p.target = trail.target AND coalesce(e.lsn < p.undone_from, true)
                FROM waltee.history_epochs p WHERE p.epoch = e.epoch))
    SELECT * INTO entry
    FROM (SELECT * FROM candidates WHERE row_key = sought UNION ALL SELECT * FROM candidates WHERE old_key = sought) e
    WHERE e.committed_at >= greatest(
        (SELECT committed_at FROM candidates WHERE row_key = sought ORDER BY 1 DESC LIMIT 1),
        (SELECT committed_at FROM candidates WHERE old_key = sought ORDER BY 1 DESC LIMIT 1)) - trail.disorder
    ORDER BY e.epoch DESC, e.lsn DESC, e.ordinal DESC LIMIT 1;
    RETURN entry;
END $$;

-- Returns the version that a table had at a time.
CREATE OR REPLACE FUNCTION waltee.history_version(trail waltee.history_trails, relation oid, at timestamptz)
RETURNS waltee.history_tables LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT t FROM waltee.history_tables t
        WHERE (t.target, t.source, t.table_oid) = (trail.target, trail.source, relation) AND t.since <= at
        ORDER BY t.number DESC LIMIT 1);
END $$;

-- Returns the names of a version's columns with these ids.
CREATE OR REPLACE FUNCTION waltee.history_names(version waltee.history_tables, ids jsonb)
RETURNS text[] LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN ARRAY(SELECT c ->> 'name' FROM jsonb_array_elements(version.columns) c
        WHERE ids @> (c -> 'id') ORDER BY c -> 'id');
END $$;

-- Returns a key that has the column names of one version with those of another.
CREATE OR REPLACE FUNCTION waltee.history_renamed(key jsonb, old waltee.history_tables, new waltee.history_tables)
RETURNS jsonb LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN (SELECT jsonb_object_agg(new_name, key -> old_name)
        FROM unnest(waltee.history_names(old, old.key), waltee.history_names(new, new.key)) n (old_name, new_name));
END $$;

-- Returns a key as the entries of a version spell it. It may name the columns as another version does.
CREATE OR REPLACE FUNCTION waltee.history_key(version waltee.history_tables, key jsonb)
RETURNS jsonb LANGUAGE plpgsql STABLE AS $$
DECLARE
    names text[] := waltee.history_names(version, version.key);
    given text[];
    other waltee.history_tables;
    part record;
    spelt text;
BEGIN
    IF jsonb_typeof(key) <> 'object' THEN
        key := jsonb_build_object(names[1], key);
    END IF;
    given := ARRAY(SELECT jsonb_object_keys(key));
    IF NOT (given @> names AND given <@ names) THEN
        SELECT * INTO other FROM waltee.history_tables t
        WHERE (t.target, t.source, t.table_oid, t.key) = (version.target, version.source, version.table_oid, version.key)
            AND given @> waltee.history_names(t, t.key) AND given <@ waltee.history_names(t, t.key)
        ORDER BY t.number DESC LIMIT 1;
        IF NOT FOUND THEN
            RAISE invalid_parameter_value USING MESSAGE = format('the key of %s.%s at that time is (%s)',
                version.schema_name, version.table_name, array_to_string(names, ', '));
        END IF;
        key := waltee.history_renamed(key, other, version);
    END IF;
    FOR part IN SELECT c ->> 'name' AS name, c ->> 'declared_type' AS type, key ->> (c ->> 'name') AS value
        FROM jsonb_array_elements(version.columns) c WHERE version.key @> (c -> 'id')
    LOOP
        IF part.value IS NULL THEN
            RAISE invalid_parameter_value USING MESSAGE = format('column %s of the key needs a value', part.name);
        END IF;
        CONTINUE WHEN jsonb_typeof(key -> part.name -> 'sha256') = 'string';
        spelt := NULL;
        -- These types have several spellings of a value. One that the column would round is no key of it.
        IF part.type ~ '^(smallint|integer|bigint|numeric|boolean|uuid|date|time|timestamp|character|bytea|inet)([(][0-9,-]+[)])?( with(out)? time zone)?$' THEN
            EXECUTE format('SELECT format(''%%s'', $1::%1$s) WHERE $1::%1$s = $1::%2$s', part.type, format_type(part.type::regtype, -1))
            INTO spelt USING part.value;
        END IF;
        IF part.type ~ '^numeric([(][0-9,-]+[)])?$' THEN
            spelt := trim_scale(spelt::numeric);
        END IF;
        spelt := coalesce(spelt, part.value);
        key := key || jsonb_build_object(part.name, CASE
            WHEN octet_length(convert_to(spelt, 'UTF8')) <= :longest_key_value THEN to_jsonb(spelt)
            ELSE jsonb_build_object('sha256', encode(sha256(convert_to(spelt, 'UTF8')), 'hex')) END);
    END LOOP;
    RETURN key;
END $$;

CREATE OR REPLACE FUNCTION waltee.history_unknown(version waltee.history_tables, cause text)
RETURNS void LANGUAGE plpgsql STABLE AS $$
BEGIN
    RAISE no_data_found USING MESSAGE = format('the trail does not know that row of %s.%s at that time: %s',
        version.schema_name, version.table_name, cause);
END $$;

-- Returns a row of a table that is not partitioned. It goes back through the row's entries and the
-- table's versions until it has a value for each column.
CREATE OR REPLACE FUNCTION waltee.history_row(
    trail waltee.history_trails, version waltee.history_tables, key jsonb, at timestamptz)
RETURNS jsonb LANGUAGE plpgsql STABLE AS $$
DECLARE
    shown jsonb := version.columns;
    other waltee.history_tables;
    beyond waltee.history_position;
    entry waltee.history_entry;
    -- The values that are known, by the ids of their columns, and the ids of the others.
    known jsonb := '{}';
    missing jsonb;
    is_found boolean := false;
    arrives boolean;
    -- Under a deferrable key, the rows that left the key later in the transaction at hand.
    departed jsonb[] := '{}';
    arrived jsonb;
    same integer;
BEGIN
    IF version.lacks_changes THEN
        PERFORM waltee.history_unknown(version, 'the target''s filter leaves out some of its changes');
    ELSIF version.unidentified THEN
        PERFORM waltee.history_unknown(version,
            'its updates and deletes do not tell their rows; set old_rows = "full", or give it a replica identity');
    END IF;
    SELECT * INTO other FROM waltee.history_tables t
    WHERE (t.target, t.source, t.table_oid) = (trail.target, trail.source, version.table_oid) AND t.number > version.number
    ORDER BY t.number LIMIT 1;
    IF FOUND THEN
        beyond := ROW(other.epoch, other.lsn, other.ordinal);
    END IF;
    IF version.knowledge = 'changes' AND other.begins = 'baseline' AND other.key <> '[]' THEN
        IF waltee.history_last_entry(trail, version.table_oid, waltee.history_key(other, key),
            ROW(version.epoch, version.lsn, version.ordinal), beyond, at + interval '1 us', 'infinity', NULL) IS NULL
        THEN
            RETURN waltee.history_row(trail, other, key, other.since);
        END IF;
    END IF;
    IF shown IS NULL THEN
        PERFORM waltee.history_unknown(version, version.cause);
    ELSIF version.key = '[]' THEN
        PERFORM waltee.history_unknown(version, 'the table has no key');
    END IF;
    key := waltee.history_key(version, key);
    missing := jsonb_path_query_array(shown, '$[*].id');
    LOOP
        entry := waltee.history_last_entry(trail, version.table_oid, key, ROW(version.epoch, version.lsn, version.ordinal),
            beyond, version.since - trail.disorder, at, CASE WHEN is_found THEN waltee.history_names(version, missing) END);
        IF departed <> '{}' AND entry.lsn IS DISTINCT FROM beyond.lsn THEN
            RETURN NULL;
        ELSIF entry IS NULL THEN
            EXIT WHEN version.begins IS NOT NULL;
            SELECT * INTO STRICT other FROM waltee.history_tables t
            WHERE (t.target, t.source, t.table_oid) = (trail.target, trail.source, version.table_oid) AND t.number < version.number
            ORDER BY t.number DESC LIMIT 1;
            key := waltee.history_renamed(key, version, other);
            beyond := ROW(version.epoch, version.lsn, version.ordinal);
            at := version.since + trail.disorder;
            version := other;
            known := known || coalesce((SELECT jsonb_object_agg(c ->> 'id', c -> 'existing_value') FROM jsonb_array_elements(shown) c
                WHERE missing @> (c -> 'id') AND (c ->> 'id')::integer > version.last_column), '{}');
        ELSE
            arrives := entry.row_key = key AND entry.new_row IS NOT NULL;
            beyond := ROW(entry.epoch, entry.lsn, entry.ordinal);
            at := entry.committed_at + trail.disorder;
            IF version.shared_key THEN
                IF is_found THEN
                    PERFORM waltee.history_unknown(version, 'under its deferrable key, a long value cannot be traced');
                END IF;
                arrived := coalesce(entry.old_row, '{}') || entry.new_row;
                same := (SELECT min(n) FROM generate_subscripts(departed, 1) n
                    WHERE arrives AND departed[n] || arrived = arrived || departed[n]);
                IF same IS NOT NULL AND NOT (departed[same] = arrived
                    AND arrived ?& waltee.history_names(version, jsonb_path_query_array(version.columns, '$[*].id')))
                THEN
                    PERFORM waltee.history_unknown(version,
                        'under its deferrable key, two rows cannot be told apart without their long values; set toast = "fill"');
                ELSIF same IS NOT NULL THEN
                    departed := departed[:same - 1] || departed[same + 1:];
                    arrives := false;
                END IF;
                IF NOT arrives AND entry.old_row IS NOT NULL AND coalesce(entry.old_key, entry.row_key) = key THEN
                    departed := departed || entry.old_row;
                END IF;
                CONTINUE WHEN NOT arrives;
                departed := '{}';
            END IF;
            IF NOT arrives AND NOT is_found THEN
                RETURN NULL;
            ELSIF NOT arrives THEN
                PERFORM waltee.history_unknown(version, 'it came to meet the target''s where with a long value that no entry has');
            END IF;
            is_found := true;
            key := coalesce(entry.old_key, key);
            known := known || coalesce((SELECT jsonb_object_agg(c ->> 'id', given)
                FROM jsonb_array_elements(version.columns) c,
                    coalesce(entry.new_row -> (c ->> 'name'), entry.old_row -> (c ->> 'name')) given
                WHERE missing @> (c -> 'id') AND given IS NOT NULL), '{}');
        END IF;
        missing := coalesce((SELECT jsonb_agg(id) FROM jsonb_array_elements(missing) id WHERE NOT known ? id::text), '[]');
        IF is_found AND missing = '[]' THEN
            RETURN (SELECT jsonb_object_agg(c ->> 'name', known -> (c ->> 'id')) FROM jsonb_array_elements(shown) c);
        END IF;
    END LOOP;
    IF version.begins = 'unknown' THEN
        PERFORM waltee.history_unknown(version, version.cause);
    ELSIF NOT EXISTS (SELECT FROM waltee.history_entries() e WHERE (e.source, e.lsn, e.ordinal, e.committed_at, e.epoch)
        = (version.source, version.lsn, version.ordinal, version.since, version.epoch))
    THEN
        PERFORM waltee.history_unknown(version,
            format('the entries of %s have been removed; waltee target recopy takes a new baseline', version.since));
    ELSIF is_found THEN
        PERFORM waltee.history_unknown(version, 'it has a long value that no entry has');
    END IF;
    RETURN NULL;
END $$;

-- Returns a row of any table. That of a partitioned table is in one of the partitions that it had then.
CREATE OR REPLACE FUNCTION waltee.history_find(
    trail waltee.history_trails, version waltee.history_tables, key jsonb, at timestamptz)
RETURNS jsonb LANGUAGE plpgsql STABLE AS $$
DECLARE
    child waltee.history_tables;
    answers jsonb[] := '{}';
    doubt text;
BEGIN
    IF version.state = 'dropped' THEN
        RETURN NULL;
    ELSIF version.state = 'unfollowed' THEN
        PERFORM waltee.history_unknown(version, version.cause);
    ELSIF NOT version.partitioned THEN
        RETURN waltee.history_row(trail, version, key, at);
    END IF;
    FOR child IN SELECT v.* FROM (SELECT DISTINCT t.table_oid FROM waltee.history_tables t
            WHERE (t.target, t.source, t.parent) = (trail.target, trail.source, version.table_oid)) ever,
        waltee.history_version(trail, ever.table_oid, at) v WHERE v.parent = version.table_oid
    LOOP
        BEGIN
            answers := array_remove(answers || waltee.history_find(trail, child, key, at), NULL);
        EXCEPTION WHEN no_data_found THEN
            doubt := SQLERRM;
        END;
    END LOOP;
    IF cardinality(answers) > 1 THEN
        RAISE cardinality_violation USING MESSAGE = format('several partitions of %s.%s have that key; name one of them',
            version.schema_name, version.table_name);
    ELSIF answers = '{}' AND doubt IS NOT NULL THEN
        RAISE no_data_found USING MESSAGE = doubt;
    ELSIF answers = '{}' AND version.knowledge <> 'complete' THEN
        PERFORM waltee.history_unknown(version, version.cause);
    END IF;
    RETURN answers[1];
END $$;

-- Returns a row by one trail. The name is of the table that had it then, or else next, or else last.
CREATE OR REPLACE FUNCTION waltee.history_answer(trail waltee.history_trails, name text, key jsonb, at timestamptz)
RETURNS jsonb LANGUAGE plpgsql STABLE AS $$
DECLARE
    version waltee.history_tables;
    relation oid;
BEGIN
    IF trail.history_table IS NULL THEN
        RAISE no_data_found USING MESSAGE = format('the table of target %s has no keys; waltee status says why', trail.target);
    ELSIF EXISTS (SELECT FROM waltee.history_epochs p
        WHERE (p.target, p.source) = (trail.target, trail.source) AND p.doubtful @> at)
    THEN
        RAISE no_data_found USING MESSAGE = 'a failover has taken back what the source did at that time';
    ELSIF at > coalesce(trail.complete_until, '-infinity') THEN
        RAISE no_data_found USING MESSAGE = format('the trail of source %s reaches only to %s; see waltee status',
            trail.source, coalesce(trail.complete_until::text, 'its start'));
    END IF;
    SELECT t.table_oid INTO relation FROM (SELECT t.table_oid, min(t.number) FILTER (WHERE t.since > at) AS next, max(t.number) AS last
        FROM waltee.history_tables t
        WHERE (t.target, t.source, t.schema_name || '.' || t.table_name) = (trail.target, trail.source, name) GROUP BY 1) t,
        waltee.history_version(trail, t.table_oid, at) v
    ORDER BY CASE WHEN v.schema_name || '.' || v.table_name = name AND v.state <> 'dropped' THEN v.number END DESC NULLS LAST,
        t.next, t.last DESC
    LIMIT 1;
    version := waltee.history_version(trail, relation, at);
    IF version IS NULL THEN
        SELECT * INTO version FROM waltee.history_tables t
        WHERE (t.target, t.source, t.table_oid) = (trail.target, trail.source, relation) ORDER BY t.number LIMIT 1;
        IF version.begins IS DISTINCT FROM 'empty' OR at < coalesce(trail.watched_since, 'infinity') THEN
            PERFORM waltee.history_unknown(version, format('the table is in the trail only since %s', version.since));
        END IF;
        RETURN NULL;
    ELSIF version.state = 'dropped' AND version.since < coalesce(trail.watched_since, 'infinity') THEN
        PERFORM waltee.history_unknown(version, 'it was dropped, and another table may have taken its name unseen');
    END IF;
    RETURN waltee.history_find(trail, version, key, at);
END $$;

-- Returns a row by any of a source's trails. Being stable, it reads them all in one snapshot.
CREATE OR REPLACE FUNCTION waltee.history_search(source text, table_name text, key jsonb, at timestamptz)
RETURNS jsonb LANGUAGE plpgsql STABLE AS $$
DECLARE
    names text[] := ARRAY[table_name];
    name text;
    trails waltee.history_trails[];
    trail waltee.history_trails;
    answer jsonb;
    is_known boolean := false;
    doubt text;
BEGIN
    IF table_name ~ '^("([^"]|"")+"|[[:alpha:]_][[:alnum:]_$]*)[.]("([^"]|"")+"|[[:alpha:]_][[:alnum:]_$]*)$' THEN
        names := names || array_to_string(parse_ident(table_name), '.');
    END IF;
    FOREACH name IN ARRAY names LOOP
        trails := ARRAY(SELECT r FROM waltee.history_trails r WHERE r.source = history_search.source AND EXISTS (
            SELECT FROM waltee.history_tables t
            WHERE (t.target, t.source, t.schema_name || '.' || t.table_name) = (r.target, r.source, name))
            ORDER BY r.target);
        EXIT WHEN cardinality(trails) > 0;
    END LOOP;
    IF cardinality(trails) = 0 THEN
        RAISE no_data_found USING MESSAGE = format('the trail has no table %s of source %s', table_name, source),
            HINT = 'Write the table as schema.name. waltee.history_tables lists those that are known.';
    ELSIF (SELECT count(DISTINCT r.database) > 1 FROM unnest(trails) r) THEN
        RAISE cardinality_violation USING MESSAGE = format('several databases of source %s have a table %s', source, name),
            HINT = 'Give each its own database for its audit table.';
    END IF;
    -- Of several targets, one may have a row that another has missed, or that its filter leaves out.
    FOREACH trail IN ARRAY trails LOOP
        BEGIN
            answer := waltee.history_answer(trail, name, key, at);
            is_known := true;
        EXCEPTION WHEN no_data_found THEN
            doubt := SQLERRM;
        END;
        EXIT WHEN answer IS NOT NULL;
    END LOOP;
    IF NOT is_known THEN
        RAISE no_data_found USING MESSAGE = doubt;
    END IF;
    RETURN answer;
END $$;

-- Returns the OIDs of the tables that have ever had a name, and of the partitions that those have ever had.
CREATE OR REPLACE FUNCTION waltee.table_oids(source text, table_name text) RETURNS oid[] LANGUAGE sql STABLE STRICT AS $$
    WITH RECURSIVE found AS (
        SELECT t.target, t.table_oid FROM waltee.history_tables t WHERE t.source = $1 AND t.schema_name || '.' || t.table_name = $2
        UNION SELECT t.target, t.table_oid FROM found f JOIN waltee.history_tables t ON (t.target, t.source, t.parent) = (f.target, $1, f.table_oid))
    SELECT ARRAY(SELECT DISTINCT table_oid FROM found)
$$;

-- It gives a running target some seconds to reach the time, if the transaction would see that.
CREATE OR REPLACE FUNCTION waltee.row_as_of(source text, table_name text, key jsonb, at timestamptz)
RETURNS jsonb LANGUAGE plpgsql VOLATILE STRICT
SET search_path = pg_catalog SET DateStyle = 'ISO, YMD' SET TimeZone = 'UTC' SET bytea_output = hex
SET plan_cache_mode = force_generic_plan SET jit = off SET enable_seqscan = off AS $$
DECLARE
    deadline timestamptz := clock_timestamp() + interval '10 s';
BEGIN
    WHILE greatest(at, clock_timestamp()) < deadline AND current_setting('transaction_isolation') = 'read committed' LOOP
        EXIT WHEN NOT EXISTS (SELECT FROM waltee.history_trails r
            WHERE r.source = row_as_of.source AND r.history_table IS NOT NULL AND at > coalesce(r.complete_until, '-infinity')
                AND EXISTS (SELECT FROM pg_stat_get_activity(r.writer) a WHERE a.pid = r.writer));
        PERFORM pg_sleep(0.01), pg_stat_clear_snapshot();
    END LOOP;
    RETURN waltee.history_search(source, table_name, key, at);
END $$;
