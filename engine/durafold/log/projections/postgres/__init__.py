"""The keeper of a result in PostgreSQL. Only making one imports psycopg."""
