"""The log in a PostgreSQL schema. Imported only for a URL, since psycopg is optional and slow."""
