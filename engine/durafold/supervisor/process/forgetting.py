"""Ends a removed process and its output, so that the engine erases both.

They are forgotten in one commit, and only once the captured files are gone: the key's next
generation is number 1 again, and must meet neither a log session nor a file of an earlier one.
"""

import os

import trio

from durafold import Engine, Reader, Send
from durafold.kits.cleanup.model import cleanup
from durafold.os import files
from durafold.supervisor import layout
from durafold.supervisor.containment.model import scope_of
from durafold.supervisor.output import model as o
from durafold.supervisor.output.model import output
from durafold.supervisor.process import vocabulary as v
from durafold.supervisor.process.model import is_removed, process


def is_at_rest(reader: Engine | Reader, key: str) -> bool:
    """Whether it has no run and awaits none, and has no cgroup and no line to pass on."""
    state = reader.state(process, key)
    if state.run or state.start_owed or state.restart_at is not None:
        return False
    return not (reader.state(output, key).sessions or reader.state(cleanup, scope_of(key)).leases)


async def delete_output(key: str) -> None:
    await trio.to_thread.run_sync(files.remove_tree, _folder(key))


def forget(engine: Engine, key: str) -> list[Send]:
    """Empty if anything of it is left. The commit fails if the key has been used since."""
    version, state = engine.version(process, key), engine.state(process, key)
    if not (is_removed(state) and is_at_rest(engine, key)) or os.path.lexists(_folder(key)):
        return []
    return [Send(process, key, v.Forget(), version), Send(output, key, o.Forget())]


def _folder(key: str) -> str:
    return f"{layout.OUTPUT}/{key}"
