import pytest

from tests.support import postgres


@pytest.fixture(params=["folder", pytest.param("postgres", marks=pytest.mark.thorough)])
def log(request, tmp_path):
    """A location in each store."""
    if request.param == "folder":
        return str(tmp_path / "data")
    return postgres.shared().url(schema=postgres.fresh_schema())
