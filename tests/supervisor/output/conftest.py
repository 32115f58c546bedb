import pytest

from tests.supervisor.output.site import Receiver, Site


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # As the owner runs in the data folder.
    return Site(tmp_path)


@pytest.fixture
def receiver():
    with Receiver() as it:
        yield it
