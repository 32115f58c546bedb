import contextlib

import pytest

from tests.end_to_end.project import kill_all_in
from tests.supervisor.instance import seaweed
from tests.supervisor.instance.site import Site, isolated, require_litestream
from tests.support.cgroups import scratch_group


@pytest.fixture(autouse=True)
def _only_the_tests_keys():
    with isolated():
        yield


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    pytest.importorskip("obstore")
    with contextlib.ExitStack() as stack:
        with isolated():
            server = stack.enter_context(seaweed.serving(tmp_path_factory.mktemp("seaweed")))
        yield server


@pytest.fixture(params=["folder", "s3"])
def store(request, tmp_path):
    return request.getfixturevalue("s3").url() if request.param == "s3" else str(tmp_path / "store")


def _lasting_site(tmp_path_factory, group=None, proxy=""):
    require_litestream()
    folder = tmp_path_factory.mktemp("site")
    try:
        with isolated():
            site = Site(folder, group, top='region = "eu-west"', proxy=proxy)
        yield site
        site.run("down")
        site.assert_nothing_runs()
    finally:
        kill_all_in(folder)


@pytest.fixture(scope="session")
def _site(tmp_path_factory):
    yield from _lasting_site(tmp_path_factory)


@pytest.fixture
def site(_site):
    """A supervisor without cgroups, which outlives the test."""
    yield _site
    _site.clear()


@pytest.fixture(scope="session")
def _east(tmp_path_factory):
    with scratch_group() as group:
        yield from _lasting_site(tmp_path_factory, group, proxy="purge = true")


@pytest.fixture(scope="session")
def _west(tmp_path_factory):
    with scratch_group() as group:
        yield from _lasting_site(tmp_path_factory, group)


@pytest.fixture
def east(_east):
    """As `site`, with a cgroup of its own. So is `west`."""
    yield _east
    _east.clear()


@pytest.fixture
def west(_west):
    yield _west
    _west.clear()
