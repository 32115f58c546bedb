"""A connection string that was taken for a folder would give each host a log of its own."""

import pathlib

import pytest

import durafold
from durafold.blocking import open_engine
from tests.support.invoking import invoke
from tests.support.machines import journal, write


@pytest.mark.parametrize(
    "text",
    [
        "port=1 host=127.0.0.1 dbname=app",
        "sslmode=require host=127.0.0.1 port=1",
        "dbname='my app' host=127.0.0.1 port=1",
        "  host = 127.0.0.1 port = 1",
        "host=/run/postgresql dbname=app",
        "service=app",
        "dbname=app",
        "'dbname=app'",
        "tcp_user_timeout=5 replication=off",
        "Host=127.0.0.1;Port=1;Username=u;Password=SECRET",
        "Server=127.0.0.1;User Id=u;Pwd=SECRET",
        "Driver={PostgreSQL};Server=127.0.0.1",
        "pgsql:host=127.0.0.1;dbname=app",
        "dbi:Pg:dbname=app",
        "jdbc:postgresql:app",
        "PGHOST=127.0.0.1",
        "127.0.0.1:5432/app",
        "u@127.0.0.1:5432",
        "$DATABASE_URL",
        "${DATABASE_URL}",
        "$(DATABASE_URL)",
        pathlib.Path("postgresql+psycopg://u:SECRET@127.0.0.1/app"),
    ],
    ids=str,
)
def test_a_connection_string_is_never_taken_for_a_folder(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(durafold.UsageError, match="starts with postgresql://") as raised:
        open_engine(text, [journal]).__enter__()
    said = invoke("tail", "--data-dir", text, status=2)
    assert "starts with postgresql://" in said.err
    assert "SECRET" not in f"{raised.value}{said}" and list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    "name", ["./host=a", "logs/host=a", "year=2026/month=1", "ghost=1", "my data", "12:30", "a@b"]
)
def test_a_folder_with_an_odd_name_is_a_folder(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with open_engine(name, [journal]) as engine:
        engine.send(journal, "k", write("a"))
    assert (tmp_path / name / "log").is_dir()
