import pytest

from durafold.session import Session
from tests.kits.session.support import Scripted, opened


@pytest.fixture
def provider(tmp_path):
    return Scripted(tmp_path / "runs")


@pytest.fixture
def engine(tmp_path):
    with opened(tmp_path) as engine:
        yield engine


@pytest.fixture
def main(engine, provider):
    return Session(engine, "main", provider)
