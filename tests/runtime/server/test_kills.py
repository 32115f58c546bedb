import contextlib

import pytest

from tests.kits.box.boat.loopback import only_loopback, sim
from tests.runtime.server import kills
from tests.support import postgres

pytestmark = pytest.mark.thorough

__all__ = ["only_loopback", "sim"]


@pytest.mark.parametrize("route", ["direct", "pooled"])
def test_killing_engines_and_their_server_under_load_loses_and_doubles_nothing(sim, route):
    postgres.require()
    with (
        postgres.Server() as server,
        postgres.Pooler(server) if route == "pooled" else contextlib.nullcontext() as pooler,
    ):
        counts = kills.run(server, sim, rounds=2, pooler=pooler)
    assert counts["kills of engines"] == 11 and counts["acknowledged commits"] > 30
