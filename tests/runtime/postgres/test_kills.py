import pytest

from tests.runtime.postgres import kills
from tests.support import postgres
from tests.system.boat.loopback import only_loopback, sim

pytestmark = pytest.mark.thorough

__all__ = ["only_loopback", "sim"]


def test_killing_three_engines_and_their_server_loses_no_event_and_leaves_one_box_per_owner(sim):
    postgres.require()
    with postgres.Server() as server:
        killed, acknowledged = kills.run(server, sim, rounds=2)
    assert killed == 11 and acknowledged > 30
