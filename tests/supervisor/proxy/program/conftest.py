import contextlib
import copy

import pytest

from tests.supervisor.proxy.program.rig import Rig


@pytest.fixture
def own(tmp_path, monkeypatch):
    """A listening socket, and no proxy yet."""
    monkeypatch.chdir(tmp_path)
    with contextlib.ExitStack() as stack:
        yield Rig(stack)


@pytest.fixture(scope="session")
def _long_lived(tmp_path_factory):
    folder = tmp_path_factory.mktemp("proxy")
    with contextlib.ExitStack() as stack:
        with contextlib.chdir(folder):
            rig = Rig(stack)
            rig.proxy = rig.start(backend_idle_timeout=600.0)
        yield folder, rig


@pytest.fixture
def rig(_long_lived, monkeypatch):
    """A proxy that outlives the test, and sends everything to `rig.app`. It must leak nothing."""
    folder, rig = _long_lived[0], copy.copy(_long_lived[1])
    monkeypatch.chdir(folder)
    with contextlib.ExitStack() as rig.stack:
        rig.app = rig.backend()
        rig.proxy.route(rig.app)
        yield rig
    rig.proxy.set({})
    rig.proxy.until(connections=0)


@pytest.fixture
def streaming(own):
    """Like `rig`, with a proxy of its own that collects no bodies."""
    own.proxy, own.app = own.start(collect_bodies=False), own.backend()
    own.proxy.route(own.app)
    return own
