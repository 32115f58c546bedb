import pytest

from tests.end_to_end.project import Project, kill_all_in


@pytest.fixture
def project(tmp_path, monkeypatch):
    # As in a user's shell. One would hide a missing flush; the other slows every command.
    for variable in ("PYTHONUNBUFFERED", "PYTHONDONTWRITEBYTECODE"):
        monkeypatch.delenv(variable, raising=False)
    try:
        yield Project(tmp_path / "project")
    finally:
        kill_all_in(tmp_path)
