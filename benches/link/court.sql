-- A county's cases and their dockets: UUID and serial keys, B-trees and a foreign key.
CREATE TABLE cases (
    id uuid PRIMARY KEY,
    no text UNIQUE,
    kind text,
    status text,
    judge int,
    filed timestamptz,
    fee numeric(10, 2),
    caption text
);
CREATE INDEX ON cases (judge, status);
CREATE TABLE events (
    id bigserial PRIMARY KEY,
    case_id uuid REFERENCES cases,
    at timestamptz,
    clerk int,
    code text,
    note text
);
CREATE INDEX ON events (case_id);

INSERT INTO cases
SELECT md5(n::text)::uuid, format('%sCF%s', 2000 + n % 25, to_char(n, 'FM000000')),
       ('{CF,CM,TR,SC}'::text[])[n % 4 + 1], 'open', n % 40,
       '2020-01-01'::timestamptz + n * '17 min'::interval, n % 900 / 3.0,
       'State v. ' || initcap(substr(md5('n' || n), 1, 9))
FROM generate_series(1, 50000) AS n;

INSERT INTO events (case_id, at, clerk, code, note)
SELECT md5((n % 50000 + 1)::text)::uuid, '2020-01-01'::timestamptz + n * '3 min'::interval,
       n % 90, 'E' || n % 60, 'Hearing set for room ' || n % 400
FROM generate_series(1, 150000) AS n;
