"""What another process may do to a folder, without a second process."""

import contextlib
import fcntl
import os

from durafold.log.file.disk import Disk
from tests.support.hosts import Writer
from tests.support.programs import REPOSITORY

FORMAT_1 = REPOSITORY / "fixtures/logs/format-1"


@contextlib.contextmanager
def locked(path, shared=False):
    """Gives a function that lets go early."""
    fd = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(fd, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        yield lambda: fcntl.flock(fd, fcntl.LOCK_UN)
    finally:
        os.close(fd)


def with_a_stale_watermark(root):
    """A log of two events, whose writer died before it published the second."""
    with Writer(Disk(), root) as writer:
        writer.write("a")
        mark = (root / "log/watermark").read_bytes()
        writer.write("b")
    (root / "log/watermark").write_bytes(mark)
    return root
