CREATE FUNCTION pg_temp.undo_columns(jsonb) RETURNS text[] LANGUAGE sql IMMUTABLE
    AS 'SELECT ARRAY(SELECT jsonb_object_keys($1))';

-- Each row must still be as expected, and gets the restored values. One with none is deleted,
-- and one that is not expected is inserted.
CREATE TEMPORARY TABLE undo_rows (
    n bigint, relation regclass, key text[], expected jsonb, restored jsonb,
    action text GENERATED ALWAYS AS (CASE WHEN restored IS NULL THEN 'delete' WHEN expected IS NULL THEN 'insert' ELSE 'update' END) STORED,
    checked text[] GENERATED ALWAYS AS (pg_temp.undo_columns(expected)) STORED,
    written text[] GENERATED ALWAYS AS (pg_temp.undo_columns(restored)) STORED,
    place tid, state text DEFAULT 'due', reason text);
-- The values of rows that cannot come back, since later work has given their keys to others.
CREATE TEMPORARY TABLE undo_forfeited (relation regclass, restored jsonb);
-- :rows
CREATE INDEX ON pg_temp.undo_rows (n);
CREATE INDEX ON pg_temp.undo_rows (state) WHERE state = 'running';
ANALYZE pg_temp.undo_rows;

-- The rest is the same for every undo.

-- Joins a pattern for each column, in which the arguments are its name, its type and that type's equality.
CREATE FUNCTION pg_temp.undo_list(relation regclass, columns text[], pattern text, separator text DEFAULT ', ')
RETURNS text LANGUAGE sql AS $$
    SELECT coalesce(string_agg(format(pattern, c.name, coalesce(format_type(t.oid, -1), 'text'), format('OPERATOR(%s.=)', coalesce((
        SELECT min(oprnamespace::regnamespace::text) FROM pg_operator
        WHERE oprname = '=' AND oprleft IN (t.oid, t.typbasetype) AND oprright = oprleft), 'pg_catalog'))), separator ORDER BY c.n), '')
    FROM unnest(columns) WITH ORDINALITY c (name, n)
        LEFT JOIN pg_attribute a ON (a.attrelid, a.attname) = (relation, c.name) LEFT JOIN pg_type t ON t.oid = a.atttypid
$$;

-- Returns a table with all its partitions.
CREATE FUNCTION pg_temp.undo_tree(relation regclass) RETURNS regclass[] LANGUAGE sql
    AS 'SELECT ARRAY(SELECT relid FROM pg_partition_tree($1)) || $1';

-- Names a table in a query, without the tables that only inherit from it.
CREATE FUNCTION pg_temp.undo_only(relation regclass) RETURNS text LANGUAGE sql
    AS $$SELECT concat(CASE WHEN relkind <> 'p' THEN 'ONLY ' END, $1) FROM pg_class WHERE oid = $1$$;

CREATE FUNCTION pg_temp.undo_name(s pg_temp.undo_rows) RETURNS text LANGUAGE sql AS $$
    SELECT format('%s (%s)', s.relation, string_agg(format('%I=%L', key, left(value, 200)), ', ' ORDER BY array_position(s.key, e.key)))
    FROM jsonb_each_text(coalesce(s.expected, s.restored)) e WHERE s.key = '{}' OR e.key = ANY (s.key)
$$;

-- Locks the rows, and fails unless each is as expected. Values are compared as text, since a type may have no equality.
CREATE FUNCTION pg_temp.undo_locate(newest xid) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    batch record;
    changed text[];
BEGIN
    FOR batch IN SELECT DISTINCT relation, key, checked FROM pg_temp.undo_rows WHERE action <> 'insert' ORDER BY 1 LOOP
        EXECUTE format('WITH wanted AS MATERIALIZED (
                SELECT n, expected, ROW(%3$s)::text COLLATE "C" AS image FROM pg_temp.undo_rows s
                WHERE (relation, checked) = ($1, $2) AND action <> ''insert''),
            found AS MATERIALIZED (
                SELECT t.ctid AS place, ROW(%2$s)::text COLLATE "C" AS image FROM ONLY %1$s t
                WHERE EXISTS (SELECT FROM wanted s WHERE %4$s s.image = ROW(%2$s)::text) FOR UPDATE OF t)
            UPDATE pg_temp.undo_rows u SET place = f.place
            FROM (SELECT *, row_number() OVER (PARTITION BY image) AS nth FROM found) f
                JOIN (SELECT n, image, row_number() OVER (PARTITION BY image) AS nth FROM wanted) w USING (image, nth)
            WHERE u.n = w.n',
            batch.relation, pg_temp.undo_list(batch.relation, batch.checked, 't.%1$I'),
            pg_temp.undo_list(batch.relation, batch.checked, '(s.expected ->> %1$L)::%2$s'),
            pg_temp.undo_list(batch.relation, batch.key, 't.%1$I %3$s (s.expected ->> %1$L)::%2$s AND', ' '))
        USING batch.relation, batch.checked;
    END LOOP;
    FOR batch IN SELECT DISTINCT relation, key FROM pg_temp.undo_rows WHERE action = 'insert' AND key <> '{}' LOOP
        EXECUTE format('UPDATE pg_temp.undo_rows s SET place = t.ctid FROM ONLY %s t WHERE %s (s.relation, s.action) = ($1, ''insert'')
                AND NOT EXISTS (SELECT FROM pg_temp.undo_rows o WHERE (o.relation, o.place) = ($1, t.ctid))',
            batch.relation, pg_temp.undo_list(batch.relation, batch.key, 't.%1$I %3$s (s.restored ->> %1$L)::%2$s AND', ' '))
        USING batch.relation;
    END LOOP;
    -- With no key, an equal row that is newer than the history may be from an earlier run of this script.
    FOR batch IN SELECT DISTINCT relation, written FROM pg_temp.undo_rows WHERE action = 'insert' AND key = '{}' LOOP
        EXECUTE format('UPDATE pg_temp.undo_rows s SET place = t.ctid FROM ONLY %s t
            WHERE (s.relation, s.action, s.written) = ($1, ''insert'', $2) AND age(t.xmin) BETWEEN -1000000 AND age($3) - 1
                AND ROW(%s)::text COLLATE "C" = ROW(%s)::text',
            batch.relation, pg_temp.undo_list(batch.relation, batch.written, 't.%1$I'),
            pg_temp.undo_list(batch.relation, batch.written, '(s.restored ->> %1$L)::%2$s'))
        USING batch.relation, batch.written, newest;
    END LOOP;
    changed := ARRAY(SELECT pg_temp.undo_name(s) FROM pg_temp.undo_rows s WHERE (action = 'insert') <> (place IS NULL) ORDER BY n LIMIT 20);
    IF changed <> '{}' THEN
        RAISE 'nothing was undone, since rows are no longer as the script expects: %', array_to_string(changed, '; ')
            USING HINT = 'Run waltee undo again, which takes the work since into account.';
    END IF;
END $$;

-- Returns the rows that a foreign key does not allow. With is_over, all are written, which in a replica's session no
-- key has seen. Otherwise it returns those of the running statement on which a key would cascade.
CREATE FUNCTION pg_temp.undo_referenced(is_over boolean, is_replica boolean) RETURNS TABLE (n bigint, reason text) LANGUAGE plpgsql AS $$
DECLARE
    k record;
    whole text := '(s.whole ->> %1$L)::%2$s AS %1$I';
BEGIN
    FOR k IN SELECT format('foreign key %I of %s', conname, conrelid::regclass) AS name,
            conrelid::regclass AS child, confrelid::regclass AS parent, convalidated, c.*
        FROM pg_constraint, LATERAL (
            SELECT array_agg(x.attname::text) AS ours, array_agg(y.attname::text) AS theirs, string_agg(
                format('p.%I OPERATOR(%s.%s) c.%I', y.attname, oprnamespace::regnamespace, oprname, x.attname), ' AND ') AS joined
            FROM unnest(conkey, confkey, conpfeqop) u (ours, theirs, equals) JOIN pg_operator o ON o.oid = equals
                JOIN pg_attribute x ON (x.attrelid, x.attnum) = (conrelid, u.ours)
                JOIN pg_attribute y ON (y.attrelid, y.attnum) = (confrelid, u.theirs)) c
        WHERE contype = 'f' AND conparentid = 0 AND (is_over OR ARRAY[confdeltype, confupdtype]::text[] && '{c,n,d}')
            AND pg_temp.undo_tree(conrelid) || pg_temp.undo_tree(confrelid) && ARRAY(SELECT DISTINCT relation FROM pg_temp.undo_rows)
    LOOP
        -- The key would take another row for the one that has not come back.
        IF is_over THEN
            RETURN QUERY EXECUTE format('SELECT s.n, $3 || '' refers to a row that cannot be restored'' FROM (
                    SELECT n, coalesce(expected, ''{}'') || restored AS whole FROM pg_temp.undo_rows
                    WHERE relation = ANY ($1) AND state = ''done'' AND written && $2 OFFSET 0) s, LATERAL (SELECT %s) c
                WHERE EXISTS (SELECT FROM (SELECT %s FROM (
                    SELECT restored AS whole FROM pg_temp.undo_forfeited WHERE relation = ANY ($4)
                    UNION ALL SELECT coalesce(expected, ''{}'') || restored FROM pg_temp.undo_rows
                    WHERE relation = ANY ($4) AND state = ''left'' AND written && $5) s OFFSET 0) p WHERE %s)',
                pg_temp.undo_list(k.child, k.ours, whole), pg_temp.undo_list(k.parent, k.theirs, whole), k.joined)
            USING pg_temp.undo_tree(k.child), k.ours, k.name, pg_temp.undo_tree(k.parent), k.theirs;
            CONTINUE WHEN NOT is_replica;
        END IF;
        RETURN QUERY EXECUTE format('SELECT s.n, $3 || '' has rows that refer to it'' FROM (
                SELECT * FROM pg_temp.undo_rows WHERE relation = ANY ($1) AND state = $4
                    AND (action = ''delete'' OR action = ''update'' AND written && $2) OFFSET 0) s, LATERAL (SELECT %s) p
            WHERE EXISTS (SELECT FROM %s c WHERE %s AND NOT EXISTS (%s))',
            pg_temp.undo_list(k.parent, k.theirs, '(s.expected ->> %1$L)::%2$s AS %1$I'), pg_temp.undo_only(k.child), k.joined,
            CASE WHEN is_over THEN format('SELECT FROM %s p WHERE %s', pg_temp.undo_only(k.parent), k.joined)
                ELSE 'SELECT FROM pg_temp.undo_rows o WHERE (o.state, o.action, o.relation, o.place) = (''running'', ''delete'', c.tableoid, c.ctid)' END)
        USING pg_temp.undo_tree(k.parent), k.theirs, k.name, CASE WHEN is_over THEN 'done' ELSE 'running' END;
        -- Under a key that is not validated, the row may have referred to nothing before.
        CONTINUE WHEN NOT is_over OR NOT k.convalidated;
        RETURN QUERY EXECUTE format('SELECT s.n, $3 || '' would refer to a row that is gone'' FROM (
                SELECT n, coalesce(expected, ''{}'') || restored AS whole FROM pg_temp.undo_rows
                WHERE relation = ANY ($1) AND state = ''done'' AND written && $2 OFFSET 0) s, LATERAL (SELECT %s) c
            WHERE num_nulls(%s) = 0 AND NOT EXISTS (SELECT FROM %s p WHERE %s FOR KEY SHARE)',
            pg_temp.undo_list(k.child, k.ours, whole), pg_temp.undo_list(k.child, k.ours, 'c.%1$I'),
            pg_temp.undo_only(k.parent), k.joined)
        USING pg_temp.undo_tree(k.child), k.ours, k.name;
    END LOOP;
END $$;

-- Writes the running rows with one statement. Through the topmost table, each finds its partition.
CREATE FUNCTION pg_temp.undo_write(relation regclass, action text, written text[], total bigint) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    root regclass := coalesce(pg_partition_root(relation), relation);
    value text := '(s.restored OPERATOR(pg_catalog.->>) %1$L)::%2$s';
    statement text;
    affected bigint;
BEGIN
    written := ARRAY(SELECT unnest(written) EXCEPT SELECT attname FROM pg_attribute WHERE attrelid = relation AND attgenerated <> '');
    statement := CASE action
        WHEN 'delete' THEN format('DELETE FROM ONLY %s t USING pg_temp.undo_rows s WHERE s.state = ''running'' AND t.ctid = s.place', relation)
        WHEN 'update' THEN format('UPDATE %s t SET %s FROM pg_temp.undo_rows s WHERE s.state = ''running'' AND t.tableoid = s.relation::pg_catalog.oid AND t.ctid = s.place',
            pg_temp.undo_only(root), pg_temp.undo_list(root, written, '%1$I = ' || value))
        ELSE format('INSERT INTO %s %s OVERRIDING SYSTEM VALUE SELECT %s FROM pg_temp.undo_rows s WHERE s.state = ''running'' ORDER BY s.n',
            root, nullif('(' || pg_temp.undo_list(root, written, '%1$I') || ')', '()'), pg_temp.undo_list(root, written, value)) END;
    PERFORM set_config('search_path', 'pg_catalog, ' || coalesce(nullif(current_setting('waltee.search_path'), ''), '""'), true);
    EXECUTE statement;
    GET DIAGNOSTICS affected = ROW_COUNT;
    SET LOCAL search_path = '';
    IF affected <> total THEN
        RAISE 'nothing was undone, since a statement on % affected % rows in place of %', relation, affected, total;
    END IF;
END $$;

-- Makes a delete and an insert of each update that is left: rows that swap a unique value, or set an identity column.
CREATE FUNCTION pg_temp.undo_replace() RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    it regclass;
    columns text[];
BEGIN
    FOR it IN SELECT DISTINCT relation FROM pg_temp.undo_rows WHERE (state, action) = ('due', 'update') LOOP
        columns := ARRAY(SELECT attname FROM pg_attribute WHERE attrelid = it AND attnum > 0 AND NOT attisdropped AND attgenerated <> 'v');
        EXECUTE format('INSERT INTO pg_temp.undo_rows (n, relation, key, restored)
            SELECT s.n, s.relation, s.key, jsonb_object($2, ARRAY[%s]) || s.restored FROM pg_temp.undo_rows s JOIN ONLY %s t ON t.ctid = s.place
            WHERE (s.relation, s.state, s.action) = ($1, ''due'', ''update'')',
            pg_temp.undo_list(it, columns, 'CASE num_nulls(t.%1$I) WHEN 0 THEN format(''%%s'', t.%1$I) END'), it)
        USING it, columns;
    END LOOP;
    UPDATE pg_temp.undo_rows SET restored = NULL WHERE (state, action) = ('due', 'update');
    RETURN FOUND;
END $$;

-- Inserts the rows that are due one by one, and returns why a constraint refuses some, by their numbers.
CREATE FUNCTION pg_temp.undo_write_each() RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    s record;
    reasons jsonb;
BEGIN
    FOR s IN SELECT n, relation, action, written FROM pg_temp.undo_rows WHERE state = 'due' ORDER BY n LOOP
        BEGIN
            UPDATE pg_temp.undo_rows SET state = 'running' WHERE (n, action) = (s.n, s.action);
            PERFORM pg_temp.undo_write(s.relation, s.action, s.written, 1);
            UPDATE pg_temp.undo_rows SET state = 'done' WHERE state = 'running';
        EXCEPTION WHEN integrity_constraint_violation THEN
            reasons := coalesce(reasons, '{}') || jsonb_build_object(s.n, SQLERRM);
        END;
    END LOOP;
    RETURN reasons;
END $$;

-- Writes all rows that are due. A statement that a constraint refuses waits for the others, which gives an order that all allow.
-- If a constraint refuses some rows for good, it returns the reason for each, by its number.
CREATE FUNCTION pg_temp.undo_write_all(is_replica boolean) RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    batch record;
    has_moved boolean;
    refusal text;
    detail text;
BEGIN
    WHILE EXISTS (SELECT FROM pg_temp.undo_rows WHERE state = 'due') LOOP
        has_moved := false;
        FOR batch IN SELECT relation, action, written, count(*) FROM pg_temp.undo_rows WHERE state = 'due'
            GROUP BY 1, 2, 3 ORDER BY array_position('{delete,update,insert}', action), min(n)
        LOOP
            BEGIN
                UPDATE pg_temp.undo_rows SET state = 'running'
                WHERE (state, relation, action, written) = ('due', batch.relation, batch.action, batch.written);
                IF batch.count > 100 THEN
                    ANALYZE pg_temp.undo_rows (state);
                END IF;
                IF NOT is_replica THEN
                    SELECT reason INTO detail FROM pg_temp.undo_referenced(false, false) LIMIT 1;
                    IF FOUND THEN
                        RAISE foreign_key_violation USING MESSAGE = format('a change to %s would cascade', batch.relation), DETAIL = detail;
                    END IF;
                END IF;
                PERFORM pg_temp.undo_write(batch.relation, batch.action, batch.written, batch.count);
                UPDATE pg_temp.undo_rows SET state = 'done' WHERE state = 'running';
                has_moved := true;
            EXCEPTION WHEN integrity_constraint_violation OR generated_always THEN
                GET STACKED DIAGNOSTICS refusal = MESSAGE_TEXT, detail = PG_EXCEPTION_DETAIL;
            END;
        END LOOP;
        CONTINUE WHEN has_moved;
        CONTINUE WHEN pg_temp.undo_replace();
        IF NOT is_replica THEN
            RAISE 'nothing was undone, since %', refusal
                USING DETAIL = detail, HINT = 'Run this as a role that may set session_replication_role.';
        END IF;
        RETURN pg_temp.undo_write_each();
    END LOOP;
    RETURN NULL;
END $$;

-- Fails if a row that was written breaks a deferrable constraint, which a replica's session does not check.
CREATE FUNCTION pg_temp.undo_check_deferrable() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    k record;
    clash text;
BEGIN
    FOR k IN SELECT conname, conrelid::regclass AS relation, coalesce(pg_get_expr(indpred, indrelid), 'true') AS predicate, c.*
        FROM pg_constraint JOIN pg_index ON indexrelid = conindid, LATERAL (
            SELECT string_agg(format('%s AS k%s', pg_get_indexdef(indexrelid, n, false), n), ', ') AS parts,
                string_agg(format('a.k%s OPERATOR(%s.%s) b.k%1$s', n, o.oprnamespace::regnamespace, o.oprname), ' AND ') AS clash
            FROM generate_series(1, indnkeyatts) n JOIN pg_operator o ON o.oid = coalesce(conexclop[n], (
                SELECT amopopr FROM pg_amop JOIN pg_opclass l ON (amopfamily, amoplefttype, amoprighttype) = (opcfamily, opcintype, opcintype)
                WHERE l.oid = indclass[n - 1] AND amopstrategy = 3))) c
        WHERE contype IN ('p', 'u', 'x') AND condeferrable AND conparentid = 0
            AND pg_temp.undo_tree(conrelid) && ARRAY(SELECT DISTINCT relation FROM pg_temp.undo_rows WHERE state = 'done' AND action <> 'delete')
    LOOP
        EXECUTE format('LOCK %s IN SHARE ROW EXCLUSIVE MODE', pg_temp.undo_only(k.relation));
        EXECUTE format('WITH t AS NOT MATERIALIZED (SELECT tableoid, ctid, age(xmin) <= 0 AS is_new, %s FROM %s WHERE %s)
            SELECT (to_jsonb(a) - ''{tableoid,ctid,is_new}''::text[])::text FROM t a JOIN t b ON %s AND (a.tableoid, a.ctid) <> (b.tableoid, b.ctid) WHERE a.is_new LIMIT 1',
            k.parts, pg_temp.undo_only(k.relation), k.predicate, k.clash) INTO clash;
        IF clash IS NOT NULL THEN
            RAISE 'nothing was undone, since constraint % of % would be broken at %', k.conname, k.relation, clash
                USING HINT = 'Later work is in the way. Mend that, or take the row out of this script and of its count.';
        END IF;
    END LOOP;
END $$;

CREATE FUNCTION pg_temp.undo(system bigint, database text, total bigint, newest xid, prefix text, mark jsonb) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    is_replica boolean;
    firing text;
    reasons jsonb;
BEGIN
    IF (SELECT system_identifier FROM pg_control_system()) <> system OR current_database() <> database THEN
        RAISE 'this script is for database % of the cluster %', database, system;
    ELSIF (SELECT count(*) FROM pg_temp.undo_rows) <> total THEN
        RAISE 'this script does not have its % rows', total;
    END IF;
    PERFORM pg_logical_emit_message(true, prefix, (mark || jsonb_build_object('user', session_user))::text);
    -- The history holds what triggers and cascades did, so they must not act again.
    BEGIN
        SET LOCAL session_replication_role = replica;
    EXCEPTION WHEN insufficient_privilege THEN
        SET CONSTRAINTS ALL DEFERRED;
    END;
    is_replica := current_setting('session_replication_role') = 'replica';
    SELECT string_agg(DISTINCT format('%s %I on %s', kind, name, relid::regclass), ', ') INTO firing
    FROM (SELECT 'trigger', tgname, tgrelid, tgenabled FROM pg_trigger WHERE NOT tgisinternal
        UNION ALL SELECT 'rule', rulename, ev_class, ev_enabled FROM pg_rewrite) t (kind, name, relid, enabled)
    WHERE enabled::text IN ('A', CASE WHEN is_replica THEN 'R' ELSE 'O' END) AND relid IN (
        SELECT unnest(pg_temp.undo_tree(coalesce(pg_partition_root(relation), relation))) FROM (SELECT DISTINCT relation FROM pg_temp.undo_rows) r);
    IF firing IS NOT NULL THEN
        RAISE 'nothing was undone, since % would fire', firing USING HINT = CASE
            WHEN is_replica THEN 'Disable that within this transaction.' ELSE 'Run this as a role that may set session_replication_role.' END;
    END IF;
    PERFORM pg_temp.undo_locate(newest);
    -- Rows that later work has tied down with a constraint are left as they are, and the rest is tried again.
    LOOP
        BEGIN
            reasons := pg_temp.undo_write_all(is_replica);
            IF reasons IS NULL THEN
                reasons := (SELECT jsonb_object_agg(n, reason) FROM pg_temp.undo_referenced(true, is_replica));
            END IF;
            EXIT WHEN reasons IS NULL;
            RAISE SQLSTATE 'WT001';
        EXCEPTION WHEN SQLSTATE 'WT001' THEN
            UPDATE pg_temp.undo_rows SET state = 'left', reason = reasons ->> n::text WHERE reasons ? n::text;
        END;
    END LOOP;
    IF is_replica THEN
        PERFORM pg_temp.undo_check_deferrable();
    END IF;
    FOR firing IN SELECT format('%s is left as it is: %s', pg_temp.undo_name(s), reason) FROM pg_temp.undo_rows s WHERE state = 'left' ORDER BY n LOOP
        RAISE WARNING '%', firing;
    END LOOP;
END $$;

SELECT FROM pg_temp.undo(:arguments);
DROP FUNCTION pg_temp.undo, pg_temp.undo_check_deferrable, pg_temp.undo_write_all, pg_temp.undo_write_each, pg_temp.undo_replace,
    pg_temp.undo_write, pg_temp.undo_referenced, pg_temp.undo_locate, pg_temp.undo_name, pg_temp.undo_only, pg_temp.undo_tree, pg_temp.undo_list;
DROP TABLE pg_temp.undo_rows, pg_temp.undo_forfeited;
DROP FUNCTION pg_temp.undo_columns;
