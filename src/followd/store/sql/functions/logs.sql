-- Finding the logs that rewinds have made at one address.

-- Every log that has had an address.
CREATE FUNCTION @fn.logs_at(_address text) RETURNS SETOF @schema.logs LANGUAGE sql STABLE AS $$
    SELECT * FROM @schema.logs WHERE address = _address AND state <> 'rewound'
    UNION ALL
    SELECT * FROM @schema.logs WHERE address = _address AND state = 'rewound'
$$;

-- A log's address. An id that is not known may be one that a rewind is about to give out.
CREATE FUNCTION @fn.address_of(_log_id text) RETURNS text LANGUAGE sql STABLE AS $$
    SELECT coalesce(
        (SELECT address FROM @schema.logs WHERE log_id = _log_id),
        regexp_replace(_log_id, '#[0-9]+$', ''))
$$;

-- The logs that have shared an address with this one, itself included.
CREATE FUNCTION @fn.lineage(_log_id text) RETURNS SETOF @schema.logs LANGUAGE sql STABLE AS $$
    SELECT kin.* FROM @schema.logs l, @fn.logs_at(l.address) kin WHERE l.log_id = _log_id
$$;
