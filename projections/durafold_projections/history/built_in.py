"""Whether a machine in a log is a built-in one, or a user's that has the same name."""

from durafold.core.machine import AnyMachine
from durafold.log.store import Source
from durafold_projections.history.replay import History, built_in
from durafold_projections.history.stored import Present, instances


def built_in_of(source: Source, name: str) -> AnyMachine | None:
    """It goes by one instance. With none, the name decides."""
    if (machine := built_in(name)) is None:
        return None
    first = Present(source, [name]).read(lambda cache: next(instances(cache, name), None))
    if first is None:
        return machine
    history = History(source, [], name, first[0], strands=True)
    next((it for it in history.steps() if not it.is_gone), None)
    return None if name in history.unloaded else machine
