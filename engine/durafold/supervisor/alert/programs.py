"""Runs the short-lived programs of a delivery, so that the owner itself loads nothing for it.

Each is noted in a file before it runs. If the owner is killed, the next ends it before it sends
anything, so that none is leaked and no alert overtakes its own recovery notice.
"""

import contextlib
import os
import subprocess
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import trio

from durafold.os import files, syscalls
from durafold.os.processes import leased
from durafold.supervisor import layout

_RUNNING = f"{layout.RUN}/alerts"
_MOST_OUTPUT_BYTES = 1 << 16
_DRAIN_SECONDS = 1.0
"""For the rest of the output. A process that could not be ended may keep the pipe open."""


class Ending(NamedTuple):
    status: int | None
    """Negative for a signal, and None if its time ran out."""
    output: bytes
    """The end of it."""


async def run(
    argv: Sequence[str],
    given: bytes,
    timeout: float,
    env: Mapping[str, str],
    cwd: str | None = None,
    stderr: int = subprocess.DEVNULL,
) -> Ending:
    """`given` is its standard input. Raises `OSError` if it can't be started."""
    variables = {os.fsencode(name): os.fsencode(value) for name, value in env.items()}
    reader, writer = os.pipe()
    with contextlib.closing(trio.lowlevel.FdStream(reader)) as pipe:
        with open(writer, "wb"), open(syscalls.memfd_create("alert"), "w+b") as stdin:
            stdin.write(given)
            stdin.seek(0)
            gated = leased.Gated(cwd, stdin, writer, stderr)
        note, output = f"{_RUNNING}/{gated.process.pid}", bytearray()
        try:
            with contextlib.suppress(OSError):  # The alert matters more than its note.
                files.write_json(note, gated.name)
            await trio.to_thread.run_sync(gated.run, list(map(os.fsencode, argv)), variables)
            async with trio.open_nursery() as nursery:
                nursery.start_soon(_keep_the_end, pipe, output)
                with trio.move_on_after(timeout):
                    await trio.to_thread.run_sync(gated.process.wait, abandon_on_cancel=True)
                status = gated.process.returncode
                nursery.cancel_scope.cancel()
        finally:
            gated.close()
            await _end(note, gated.name)
        with trio.move_on_after(_DRAIN_SECONDS):
            await _keep_the_end(pipe, output)
    return Ending(status, bytes(output))


async def _keep_the_end(pipe: trio.lowlevel.FdStream, output: bytearray) -> None:
    async for data in pipe:
        output += data
        del output[:-_MOST_OUTPUT_BYTES]


async def _end(note: str, name: str | None) -> None:
    """The program and all that it has started. If that fails, the note stays for the next owner."""
    with trio.CancelScope(shield=True), contextlib.suppress(OSError):
        if name:
            await trio.to_thread.run_sync(leased.end_tree, name)
        os.unlink(note)


async def end_leftovers() -> None:
    """Those of an earlier owner."""
    with contextlib.suppress(OSError):
        for note in [f"{_RUNNING}/{entry}" for entry in os.listdir(_RUNNING)]:
            await _end(note, files.read_json(note))
