import os

import pytest

from tests.end_to_end.conftest import project
from tests.kits.box.boat.loopback import only_loopback, sim
from tests.privacy.canaries import Canaries
from tests.privacy.gossip import Gossip
from tests.supervisor.instance.site import isolated

__all__ = ["only_loopback", "project", "sim"]


@pytest.fixture(autouse=True)
def _without_a_umask_or_anybodys_keys():
    before = os.umask(0)
    with isolated():
        yield
    os.umask(before)


@pytest.fixture
def canaries():
    return Canaries()


@pytest.fixture
def gossip():
    with Gossip() as server:
        yield server
