"""Searches all that is on the drive, or that a power cut could bring back, for erased instances."""

import contextlib
import re

import msgspec

from durafold.core import notices
from durafold.core.indexing import spell_text
from durafold.log.table.database import TableLost
from durafold.log.table.reading import as_json
from durafold.log.table.rows import receipts_of
from durafold.testing import phrases
from durafold.testing.audit import ROOT, mount, source_on
from durafold.testing.canonical import ID
from durafold.testing.database import look_into
from durafold.testing.decisions import is_notice
from durafold.testing.drive import Drive
from durafold.testing.model import Broken
from durafold.testing.witness import Erasure, Witness

_ENTRY = re.compile(rb'\{"seq":(\d+),"at":\d+,"machine":(".*?"),"key":(".*?"),"type":"(.*?)"')

_ITS = "(SELECT id FROM table_machines WHERE name = $1)"
_ROWS = {
    "row": f"table_instances WHERE machine IN {_ITS} AND key = $2 AND born != 0",
    "state": "table_states WHERE key = $2 AND edition IN "
    f"(SELECT id FROM table_editions WHERE machine IN {_ITS})",
    "receipt": f"table_receipts WHERE machine IN {_ITS} AND data IS NOT NULL "
    "AND substr(name, 1, length($4)) = $4",
}
_LEFT_IN_THE_TABLE = "SELECT " + ", ".join(
    f"(SELECT '{what}' FROM {rows} AND seq < $3)" for what, rows in _ROWS.items()
)


class Remains:
    def __init__(self, drive: Drive, witness: Witness) -> None:
        self._drive, self._witness = drive, witness
        self._finished: list[Erasure] = []
        self._clean: set[bytes] = set()
        """Contents in which none of those was found."""

    def check(self) -> None:
        """What has once been scrubbed never comes back."""
        if self._finished and (found := self._search(self._finished, self._clean)):
            raise Broken(found)

    def expect_none_of(self, erasures: list[Erasure]) -> None:
        self._finished += [it for it in erasures if it not in self._finished]
        self._clean.clear()
        self.check()

    def of(self, erasures: list[Erasure]) -> str | None:
        """What is left of any of these, if anything is."""
        left = [it for it in erasures if it not in self._finished]
        return self._search(left, set()) if left else None

    def _search(self, erasures: list[Erasure], clean: set[bytes]) -> str | None:
        for path, content in self._drive.remains():
            if content and content not in clean:
                for erasure in erasures:
                    if what := self._find(erasure, path, content):
                        title, where = phrases.instance(erasure.name), path.removeprefix(f"{ROOT}/")
                        return f"{title} was erased, and {what} of it is left in {where}"
                clean.add(content)
        return None

    def _find(self, erasure: Erasure, path: str, content: bytes) -> str | None:
        if path.startswith(f"{ROOT}/table/"):
            return _in_the_table(erasure, content) or self._id_in(erasure, content)
        if path == f"{ROOT}/log/base":
            return _in_the_base(erasure, content) or self._id_in(erasure, content)
        if path.startswith(f"{ROOT}/log/base"):  # A draft, which may be cut short.
            return self._id_in(erasure, content)
        return _among_entries(erasure, content)

    def _id_in(self, erasure: Erasure, content: bytes) -> str | None:
        """A generated id that no other instance was told gives away even a deleted row."""
        its, others = set[str](), set[str]()
        for entry in self._witness.entries:
            is_its = (entry.machine, entry.key) == erasure.name and entry.seq < erasure.seq
            if not is_its:
                others.update(it[0] for it in ID.finditer(msgspec.json.encode(entry).decode()))
            elif not is_notice(entry):
                its.update(it[0] for it in ID.finditer(bytes(entry.data).decode()))
        return next((f"the id {it}" for it in sorted(its - others) if it.encode() in content), None)


def _among_entries(erasure: Erasure, content: bytes) -> str | None:
    """By their text, so that a torn copy or a draft is searched as well as a segment."""
    name = [msgspec.json.encode(it) for it in erasure.name]
    for seq, *its_name, kind in _ENTRY.findall(content):
        if (
            its_name == name
            and int(seq) < erasure.seq
            and kind.decode("latin-1") not in notices.GONE
        ):
            return f"event {int(seq)}"
    return None


def _in_the_base(erasure: Erasure, content: bytes) -> str | None:
    (machine, key), root = erasure.name, ROOT.removeprefix("/")
    base = source_on(mount({root: {"log": {"base": content}}})).base()
    for part in base.tables(machine) if base else ():
        if key in part.instances and part.instances[key].born < erasure.seq:
            return "the state"
        if any(it.key == key and it.outcomes and it.commit < erasure.seq for it in part.remembered):
            return "a receipt"
    return None


def _in_the_table(erasure: Erasure, content: bytes) -> str | None:
    machine, key = erasure.name
    values = (as_json(machine), spell_text(key), erasure.seq, receipts_of(key))
    with contextlib.suppress(TableLost):  # Of a damaged one, only the bytes can be searched.
        found = look_into(content, (_LEFT_IN_THE_TABLE, *values))
        return next((f"a {it.decode()}" for it in found if it), None)
    return None
