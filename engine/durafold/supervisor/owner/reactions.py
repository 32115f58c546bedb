"""What the owner waits for in other machines."""

from durafold import Reaction, Reader, Retry
from durafold.supervisor.instance.reactions import first_unparked, is_parked
from durafold.supervisor.owner.model import AwaitProcesses, NoteProcessesStopped
from durafold.supervisor.process.model import process


def reactions() -> list[Reaction]:
    # What last held it up is looked at first. That changes no answer, but while it still holds, a
    # change to any of thousands of others does not lead to a search through them all.
    key: str | None = None
    host: str | None = None

    def await_processes(effect: AwaitProcesses, reader: Reader) -> NoteProcessesStopped | None:
        """Until no process runs, and no instance is left that would start one in order to park."""
        nonlocal key, host
        if (key and reader.state(process, key).run) or (host and not is_parked(reader, host)):
            return None
        states = reader.states(process)
        # They tend to end in the order in which they were told to, so the last is a good guess.
        key = next((other for other in reversed(states) if states[other].run), None)
        host = None if key else first_unparked(reader)
        return None if key or host else NoteProcessesStopped(effect.epoch)

    return [Reaction(await_processes, retry=Retry(max_delay=2.0))]
