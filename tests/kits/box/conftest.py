import pytest

from tests.kits.box.boat.loopback import only_loopback, sim
from tests.kits.box.site import Site

__all__ = ["only_loopback", "sim"]


@pytest.fixture
def site(tmp_path, sim):
    return Site(tmp_path / "data", sim)


@pytest.fixture
def boxes(site):
    with site.open() as opened:
        yield opened
