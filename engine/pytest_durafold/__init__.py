"""The fixture `virtual_time`.

pytest loads this wherever durafold is installed. So it is a package of its own, which imports
durafold only for a test that asks for the fixture.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from durafold.testing.virtual_time import VirtualTime


@pytest.fixture
def virtual_time() -> Iterator["VirtualTime"]:
    """durafold's engines run on a clock that only `virtual_time.advance(...)` moves.

    A declared engine gets an empty log in a temporary folder.
    """
    from durafold.testing.virtual_time import VirtualTime

    with VirtualTime() as time:
        yield time
