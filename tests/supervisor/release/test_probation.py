"""A process has lasted its probation only if the kernel says so too."""

import subprocess

import trio
import trio.testing

from durafold import open_engine
from durafold.os.processes import identity
from durafold.supervisor.process import vocabulary as p
from durafold.supervisor.process.model import process
from durafold.supervisor.release.handlers import exits_recorded


async def test_a_probation_does_not_end_before_the_log_has_an_exit_within_it(tmp_path):
    with subprocess.Popen(["sleep", "600"]) as sleeper:
        try:
            ticks = identity.read_stat(sleeper.pid).start_ticks
            child = p.Child(identity.realm(), sleeper.pid, ticks)
            async with open_engine(tmp_path, [process]) as engine:
                for command in (
                    p.Declare("spec", p.Policy(restart="never"), child.realm),
                    p.Start(),
                    p.NoteStarted(1, child, 1.0, p.Watcher(1, 1)),
                ):
                    await engine.send(process, "web", command)
                states, answers = engine.states(process), []
                assert await exits_recorded(engine, states)

                async def look():
                    answers.append(await exits_recorded(engine, states))

                sleeper.kill()
                sleeper.wait()
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(look)
                    await trio.testing.wait_all_tasks_blocked()
                    assert answers == []
                    await engine.send(process, "web", p.NoteExited(1, None, "SIGKILL", 1.1))
                assert answers == [False]
        finally:
            sleeper.kill()
