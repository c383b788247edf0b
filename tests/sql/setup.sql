-- Runs first; every other file gets a copy of the database as this one leaves it.
ALTER PUBLICATION everything SET (publish = 'insert, update, delete, truncate');
