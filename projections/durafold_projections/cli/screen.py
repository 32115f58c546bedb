"""The standard streams of `up`, whose readers may leave at any time without stopping anything."""

import contextlib
import errno
import os
import sys
from typing import TextIO

import click

from durafold_projections.terminal import plain

_READER_GONE = (errno.EPIPE, errno.ECONNRESET, errno.ENOTCONN, errno.EIO)
"""A terminal that has hung up gives EIO."""


def say(notice: str) -> None:
    echo(f"durafold: {notice}")


def echo(line: str) -> None:
    """On standard error. It never fails."""
    try:
        click.echo(plain(line), err=True)
    except OSError as error:
        if is_closed(error):
            mute(sys.stderr)


def is_closed(error: OSError) -> bool:
    return isinstance(error, BrokenPipeError) or error.errno in _READER_GONE


def mute(stream: TextIO) -> None:
    with open(os.devnull, "wb") as nothing:
        os.dup2(nothing.fileno(), stream.fileno())


def finish() -> None:
    """Drops what can't be written, which would otherwise change the exit status."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError):
            stream.flush()
            continue
        mute(stream)
