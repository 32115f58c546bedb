import pytest

from tests.end_to_end.project import Project, kill_all_in


@pytest.fixture
def project(tmp_path):
    try:
        yield Project(tmp_path / "project")
    finally:
        kill_all_in(tmp_path)
