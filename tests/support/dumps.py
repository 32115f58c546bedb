"""Backups of a log in PostgreSQL, made and restored with the server's own programs."""

import subprocess

from tests.support import postgres


def dump(place):
    """It restores a schema named `durafold`."""
    argv = [postgres.programs() / "pg_dump", "-O", "-n", place.schema, place.server.url()]
    text = subprocess.run(argv, check=True, stdout=subprocess.PIPE).stdout
    return text.replace(place.schema.encode(), b"durafold")


def restore(text):
    """Under a new name."""
    place = postgres.Place(postgres.shared())
    psql = [postgres.programs() / "psql", "-qX1", "-v", "ON_ERROR_STOP=1", place.server.url()]
    rename = f"ALTER SCHEMA durafold RENAME TO {place.schema};".encode()
    subprocess.run(psql, input=text + rename, check=True, stdout=subprocess.DEVNULL)
    return place
