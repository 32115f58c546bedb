import pytest

from tests.machines.workspace.site import Site


@pytest.fixture
def site(tmp_path):
    with Site(tmp_path).opened() as opened:
        yield opened
