"""The data folders in fixtures/data/, and what they hold.

A release's folder has two recordings. `supervisor` is a project whose supervisor was killed.
`every-event` is that log, carried on by library programs and then by single commands until every
type of event is in it. Each has `data/`, its `export.jsonl`, and `expected.json`. `every-event`
also has `steps.jsonl`, with states from along the way.
"""

import contextlib
import json
import re
import shutil
from pathlib import Path

import msgspec

from durafold.core.notices import NOTICES
from durafold.log.reading import open_source, read_log
from durafold.supervisor.builtin import MACHINES as BUILT_IN
from tests.compatibility.kettle import kettle
from tests.compatibility.stored import ENGINE

RECORDINGS = Path(__file__).parents[2] / "fixtures" / "data"
MACHINES = [*BUILT_IN, kettle]
BY_NAME = {it.name: it for it in MACHINES}


def recordings(kind="*"):
    """The oldest first."""
    found = (it for it in RECORDINGS.glob(f"*/{kind}") if it.is_dir())
    return sorted(found, key=lambda it: (list(map(int, re.findall(r"\d+", it.parent.name))), it))


def copy_of(recording, folder):
    """With the modes that it had, which git does not keep."""
    copy = Path(shutil.copytree(recording, folder / recording.name))
    for path in (copy, *copy.rglob("*")):
        path.chmod(0o700 if path.is_dir() else 0o600)
    return copy


def expected_of(recording):
    return json.loads((recording / "expected.json").read_text())


def contents(fold):
    """All that a log comes to, as JSON values."""
    machines = {
        machine.name: {
            "state_version": machine.state.__stored_version__,
            "instances": {
                key: {"version": fold.table(machine).instances[key].version, "state": state}
                for key, state in sorted(fold.states(machine).items())
            },
        }
        for machine in MACHINES
        if fold.states(machine)
    }
    pending = sorted(fold.pending_effects(), key=lambda it: it.idempotency_key)
    found = {"last_seq": fold.seq, "machines": machines, "pending": pending}
    return json.loads(msgspec.json.encode(found))


def _entries(data):
    with contextlib.closing(open_source(data)) as source:
        return [it for some in source.reader(source.first_seq() - 1).chunks() for it in some]


def events_in(data):
    """The types of the events that are kept, as `event_types` names them."""
    return {(ENGINE if it.type in NOTICES else it.machine, it.type) for it in _entries(data)}


def steps_in(data):
    """Each entry that is kept, with its instance's state before and after it."""
    entries = _entries(data)
    fold = read_log(data, MACHINES, until=entries[0].seq - 1, use_table=False)
    for entry in entries:
        before = fold.state(BY_NAME[entry.machine], entry.key)
        fold.apply([entry])
        yield entry, before, fold.state(BY_NAME[entry.machine], entry.key)
