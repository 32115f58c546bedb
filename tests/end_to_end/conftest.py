import shutil

import pytest

from tests.end_to_end.project import Project, kill_all_in, running_in, until


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)  # It would hide a missing flush.
    try:
        yield Project(tmp_path / "project")
    finally:
        kill_all_in(tmp_path)


class _SharedProject(Project):
    """The log remembers a name's generations and events, so a test that repeats another test's
    name gets a new supervisor. Otherwise it would pass or fail by the order of the tests."""

    keeps_owner = True

    def __init__(self, folder):
        super().__init__(folder)
        self._earlier_names, self._names = set(), set()

    def configure(self, top="", **processes):
        if repeated := self._earlier_names & processes.keys():
            assert not self._names, f"an earlier test has used {repeated}: choose another name"
            kill_all_in(self.folder)
            shutil.rmtree(self.data)
            self._earlier_names.clear()
        self._names |= processes.keys()
        super().configure(top, **processes)

    def end_test(self):
        self._earlier_names |= self._names
        self._names.clear()


@pytest.fixture(scope="session")
def _long_lived_project(tmp_path_factory):
    project = _SharedProject(tmp_path_factory.mktemp("shared"))
    try:
        yield project
    finally:
        kill_all_in(project.folder)


@pytest.fixture
def shared(_long_lived_project):
    """A supervisor that outlives the test. It is quickest with names that no other test uses."""
    project = _long_lived_project
    yield project
    project.end_test()
    project.apply("# Nothing.")
    until(lambda: not project.rows(), "the processes to go")
    until(
        lambda: {it.pid for it in running_in(project.folder)} == {project.owner, project.guardian},
        "nothing to be left",
    )
    for file in project.folder.iterdir():
        if file.is_file():
            file.unlink()
