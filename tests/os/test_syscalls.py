import os
import select
import signal
import subprocess

import pytest

from durafold.os import syscalls


@pytest.fixture(autouse=True, params=["as built", "built against old headers"])
def python(request, monkeypatch):
    if request.param != "as built":
        for name in ("os.pidfd_open", "os.memfd_create", "signal.pidfd_send_signal"):
            monkeypatch.delattr(name, raising=False)


def test_a_process_is_signalled_and_awaited_by_descriptor():
    child = subprocess.Popen(["sleep", "300"])
    try:
        with open(syscalls.pidfd_open(child.pid)) as pidfd:
            assert not os.get_inheritable(pidfd.fileno())
            syscalls.pidfd_send_signal(pidfd.fileno(), signal.SIGTERM)
            assert select.select([pidfd], [], [], 60)[0]
            assert child.wait() == -signal.SIGTERM
            with pytest.raises(ProcessLookupError):
                syscalls.pidfd_send_signal(pidfd.fileno(), signal.SIGTERM)
    finally:
        child.kill()
        child.wait()


def test_a_file_in_memory_is_not_inherited():
    with open(syscalls.memfd_create("secret"), "w+b") as file:
        assert not os.get_inheritable(file.fileno())
        assert os.readlink(f"/proc/self/fd/{file.fileno()}").startswith("/memfd:secret")
