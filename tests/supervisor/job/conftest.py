import pytest

from tests.supervisor.job.site import Site


@pytest.fixture
def site(tmp_path):
    with Site(tmp_path).opened() as opened:
        yield opened
