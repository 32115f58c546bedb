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
    output, status = bytearray(), None
    reader, writer = os.pipe()
    with contextlib.closing(trio.lowlevel.FdStream(reader)) as pipe:
        with open(writer, "wb"), open(syscalls.memfd_create("alert"), "w+b") as stdin:
            stdin.write(given)
            stdin.seek(0)
            gated = leased.Gated(cwd, stdin, writer, stderr)
        note = f"{_RUNNING}/{gated.process.pid}"
        try:
            with contextlib.suppress(OSError):  # A full disk must not keep an alert from going out.
                files.write_json(note, gated.name)
            variables = {os.fsencode(name): os.fsencode(value) for name, value in env.items()}
            orders = list(map(os.fsencode, argv)), variables
            async with trio.open_nursery() as nursery:
                nursery.start_soon(_keep_the_end, pipe, output)
                failure = await trio.to_thread.run_sync(_open_gate, gated, *orders)
                with trio.move_on_after(0 if failure else timeout):
                    status = await trio.to_thread.run_sync(
                        gated.process.wait, abandon_on_cancel=True
                    )
                await _end(gated.name)
                nursery.cancel_scope.deadline = trio.current_time() + 1.0
            if failure:
                raise failure
        finally:
            gated.close()
            await _end(gated.name)
            with contextlib.suppress(OSError):
                os.unlink(note)
    return Ending(status, bytes(output))


def _open_gate(gated: leased.Gated, argv: list[bytes], env: dict[bytes, bytes]) -> OSError | None:
    try:
        gated.run(argv, env)
    except OSError as error:
        return error
    return None


async def _keep_the_end(pipe: trio.lowlevel.FdStream, output: bytearray) -> None:
    async for data in pipe:
        output += data
        del output[:-_MOST_OUTPUT_BYTES]


async def _end(name: str) -> None:
    with trio.CancelScope(shield=True), contextlib.suppress(OSError):
        await trio.to_thread.run_sync(leased.end_tree, name)


async def end_leftovers() -> None:
    """Those of an earlier owner."""
    with contextlib.suppress(OSError):
        for entry in os.listdir(_RUNNING):
            if name := files.read_json(f"{_RUNNING}/{entry}"):
                await _end(name)
            os.unlink(f"{_RUNNING}/{entry}")
