import pytest

from tests.end_to_end.project import Project, kill_all_in, running_in, until


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)  # It would hide a missing flush.
    try:
        yield Project(tmp_path / "project")
    finally:
        kill_all_in(tmp_path)


@pytest.fixture(scope="session")
def _long_lived_project(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("shared"))
    project.keeps_owner = True
    try:
        yield project
    finally:
        kill_all_in(project.folder)


@pytest.fixture
def shared(_long_lived_project):
    """A supervisor that outlives the test. Give each process a name that no other test uses."""
    project = _long_lived_project
    yield project
    project.apply("# Nothing.")
    until(lambda: not project.rows(), "the processes to go")
    until(
        lambda: {it.pid for it in running_in(project.folder)} == {project.owner, project.guardian},
        "nothing to be left",
    )
    for file in project.folder.iterdir():
        if file.is_file():
            file.unlink()
