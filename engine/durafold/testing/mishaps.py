"""The steps in which something happens to a process or to the disk."""

import errno
import os
import random
import re
from collections.abc import Callable
from functools import partial

from durafold.testing import database
from durafold.testing.actor import POLL_SECONDS, Actor, Trap
from durafold.testing.audit import ROOT
from durafold.testing.disk import SimulatedDisk
from durafold.testing.drive import Directory, File, everything, nothing_unsynced
from durafold.testing.model import Model
from durafold.testing.simulation import Simulation, pick

_SEALED_ROW = re.compile(rb"[0-9a-f]{8}\[\"")


def start_engine(
    sim: Simulation, kind: int, trouble: int, calls: int, version: Model | None = None
) -> None:
    """A restart, or a second engine. One in four has no handlers. Some meet trouble at once."""
    serves = kind != 3 or not any(actor.serves for actor in sim.engines())
    actor = sim.start(serves, version)
    sim.tell(f"{actor.name} starts" + ("" if serves else ", without handlers"))
    if trouble == 4:
        actor.trap = Trap(calls, False, actor.crash_in)
    elif trouble == 5:  # Most likely in recovery, if there is anything to recover.
        actor.trap = Trap(calls % 3, True, partial(_fail, sim, actor, calls // 3))


def kill_engine(sim: Simulation, engine: int) -> None:
    actor = pick(sim.engines(), engine)
    sim.tell(f"{actor.name} is killed")
    actor.kill()


def cut_power(sim: Simulation, seed: int) -> None:
    sim.tell("the power fails")
    sim.drive.power_cut(random.Random(seed).randrange if seed else nothing_unsynced)
    for actor in sim.actors:
        actor.kill()


def _set_trap(actor: Actor, calls: int, spring: Callable[[str], None]) -> None:
    """Most calls only read, so half of the traps count just those that change the disk."""
    only_changes = calls % 2 == 0
    actor.trap = Trap(calls // 2 % 8 if only_changes else calls // 2, only_changes, spring)


def crash_at_io(sim: Simulation, engine: int, calls: int, power: int) -> None:
    actor = pick(sim.engines(), engine)

    def spring(call: str) -> None:
        if power % 2:
            sim.afterwards.append(partial(cut_power, sim, power // 2))
        actor.crash_in(call)

    _set_trap(actor, calls, spring)


def _fail(sim: Simulation, actor: Actor, how: int, call: str) -> None:
    if how & 2:
        sim.afterwards.append(partial(read, sim))
    actor.fail_in(errno.ENOSPC if how & 1 else errno.EIO, call)


def fail_at_io(sim: Simulation, engine: int, calls: int, how: int) -> None:
    actor = pick(sim.engines(), engine)
    _set_trap(actor, calls, partial(_fail, sim, actor, how))


def read_at_io(sim: Simulation, engine: int, calls: int) -> None:
    actor = pick(sim.engines(), engine)

    def spring(call: str) -> None:
        sim.tell(f"a reader reads the log just before {actor.name}'s {call}")
        with sim.reporting():
            sim.read()
            for other in sim.engines():
                if other is not actor and other.trap is None and not other.unlucky:
                    assert other.engine is not None
                    other.engine.pending_effects()  # It catches up first.
                    sim.glance(other)

    _set_trap(actor, calls, spring)


def read(sim: Simulation) -> None:
    sim.tell("a reader reads the log")
    sim.read()


def fill_disk(sim: Simulation, room: int) -> None:
    sim.tell(f"the disk has only {room} bytes left")
    sim.drive.capacity = sim.drive.used() + room
    _warn(sim)


def free_disk(sim: Simulation) -> None:
    sim.tell("the disk has room again")
    sim.drive.capacity = None


def table_file(sim: Simulation) -> File | None:
    try:
        found = sim.drive.find(f"{ROOT}/table/{database.NAME}")
    except FileNotFoundError:
        return None
    return found if isinstance(found, File) else None


def delete_table(sim: Simulation, with_folder: int) -> None:
    """As `rm` does, without a sync, so a power cut may bring it back."""
    sim.tell("somebody deletes the table")
    path, name = (ROOT, "table") if with_folder else (f"{ROOT}/table", database.NAME)
    folder = sim.drive.find(path)
    assert isinstance(folder, Directory)
    folder.change({name: None})


def damage_table(sim: Simulation, how: int, where: int) -> None:
    file, page = table_file(sim), database.PAGE_BYTES
    assert file is not None
    start = where % max(len(file.data) // page, 1) * page
    rows = [it.end() for it in _SEALED_ROW.finditer(file.data)]
    if how == 0:
        sim.tell(f"the table is cut off after {start} bytes")
        file.truncate(start)
    elif how == 1 and rows:
        sim.tell("a bit flips in a row of the table")
        place = min(pick(rows, where) + where // len(rows) % 8, len(file.data) - 1)
        file.write(bytes([file.data[place] ^ 1]), place)
    else:
        sim.tell(f"page {start // page} of the table is overwritten")
        file.write(random.Random(where).randbytes(page) if how == 2 else bytes(page), start)
    file.flush(everything)


def hold_lock(sim: Simulation) -> None:
    """Commands and results pile up behind it, and then share one batch."""
    sim.tell("another process takes the log's lock, and is suspended")
    sim.lock_holder = disk = SimulatedDisk(sim.drive, "a suspended process")
    disk.try_lock(disk.open(ROOT, os.O_RDONLY | os.O_DIRECTORY))
    _warn(sim)


def release_lock(sim: Simulation) -> None:
    assert sim.lock_holder is not None
    sim.tell("the suspended process is killed")
    sim.lock_holder.kill()
    sim.clock.jump(POLL_SECONDS)
    sim.afterwards.append(partial(sim.clock.jump, POLL_SECONDS))  # For the second in line.


def _warn(sim: Simulation) -> None:
    for actor in sim.actors:
        actor.unlucky = True
