"""Keeps tests away from the real service, whatever the environment or the code under test says."""

import os
import socket

import pytest

from durafold.box import Simulator


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch):
    for name in list(os.environ):
        if name.lower().endswith("_proxy") or name.startswith("BOAT_"):
            monkeypatch.delenv(name)
    # Children inherit this. An empty URL is refused, where a missing one means the real service.
    monkeypatch.setenv("BOAT_BASE_URL", "")
    resolve = socket.getaddrinfo

    def guarded(host, *arguments, **options):
        if host not in ("127.0.0.1", b"127.0.0.1", "localhost", b"localhost"):
            pytest.fail(f"a test tried to reach {host!r}")
        return resolve(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)


@pytest.fixture
def sim():
    with Simulator() as simulator:
        yield simulator
