"""Looks at copies of the simulated drive, since even a reader may sync the real one."""

import itertools
from collections.abc import Iterator

import msgspec

from durafold.core import notices
from durafold.core.errors import Error, LogMissing
from durafold.log.entry import Entry
from durafold.log.file.folder import Folder
from durafold.log.file.reader import FileSource
from durafold.log.fold import Fold, Table
from durafold.log.restore import restore
from durafold.log.revisions import Lineage
from durafold.log.table.opening import read_whole
from durafold.testing.disk import SimulatedDisk
from durafold.testing.drive import Directory, Drive, File
from durafold.testing.model import Broken, Model
from durafold.testing.witness import Witness

ROOT = "/data"
_TABLE = "table"
_TABLE_AND_BASE = (f"{ROOT}/{_TABLE}/", f"{ROOT}/log/base")

_Image = dict[str, "bytes | _Image"]


def source_on(drive: Drive) -> FileSource:
    return FileSource(Folder(SimulatedDisk(drive, "a reader"), ROOT))


def read_all(source: FileSource) -> tuple[int, list[Entry]]:
    """The last event that was compacted away, and the entries after it."""
    try:
        start = source.first_seq() - 1
    except LogMissing:
        return 0, []
    return start, [entry for chunk in source.reader(start).chunks() for entry in chunk]


def commits(entries: list[Entry]) -> Iterator[list[Entry]]:
    return (list(some) for _, some in itertools.groupby(entries, lambda it: it.commit or it.seq))


class Audit:
    def __init__(self, model: Model, drive: Drive, witness: Witness) -> None:
        self._model = model
        self._drive = drive
        self._witness = witness
        self._platter: _Image | None = None
        self._durable: tuple[int, list[Entry]] = (0, [])
        self._checked: tuple[int, _Image] | None = None
        self._replayed: tuple[int, _Image] | None = None
        self._replays: dict[Model, Fold] = {}
        """Of that log, by version."""
        self._table: object = None
        """The table and the base, as they were last compared with a replay."""
        self._lineages: dict[bytes, Lineage] = {}

    def durable_after(self, seq: int, who: str) -> list[Entry]:
        """What the witness has not seen up to `seq`. All of it must outlive a power cut now."""
        image = _image(self._drive.root, durable=True, without=_TABLE)
        if image != self._platter:
            try:
                self._durable = read_all(source_on(mount(image)))
            except Error as error:
                raise Broken(f"after a power cut, the log would be refused: {error}") from error
            self._platter = image
            self.compare(*self._durable, "what is on the disk")
        start, entries = self._durable
        if (end := start + len(entries)) < self._witness.seq:
            raise Broken(f"event {end + 1} was seen, and has vanished from the disk")
        if end < seq:
            raise Broken(f"{who} has seen event {seq}, which a power cut would lose")
        if start > self._witness.seq:
            raise Broken(f"events up to {start} were compacted away before anybody saw them")
        return entries[self._witness.seq - start : max(0, seq - start)]

    def compare(self, start: int, entries: list[Entry], where: str) -> None:
        for seen, entry in zip(self._witness.entries[start:], entries, strict=False):
            if seen != entry and not self._stands_for(entry, seen):
                raise Broken(f"event {seen.seq} was seen as {seen.type}, but not so in {where}")

    def _stands_for(self, entry: Entry, seen: Entry) -> bool:
        is_erased = self._witness.is_erased((seen.machine, seen.key), seen.seq)
        kept = ("seq", "at", "machine", "key", "commit", "part")
        is_alike = all(getattr(entry, it) == getattr(seen, it) for it in kept)
        return entry.type == notices.PLACEHOLDER and is_erased and is_alike

    def check_replay(self) -> None:
        """A replay gives what the witness has. So does each new table, plus the tail."""
        seq, image = self._witness.seq, _image(self._drive.root, durable=False)
        if not seq or self._checked == (seq, image):
            return
        self._checked = (seq, image)
        if (log := (seq, _image(self._drive.root, False, without=_TABLE))) != self._replayed:
            self._replayed, self._replays = log, {}
        source = source_on(mount(image))
        revisions = msgspec.json.encode((lineage := source.read_revisions()).revisions)
        # They take longer to make than the rest of a replay takes.
        lineage.codecs = self._lineages.setdefault(revisions, lineage).codecs
        files = self._drive.files(ROOT)
        table = [bytes(it.data) for path, it in files if path.startswith(_TABLE_AND_BASE)]
        has_changed, self._table = table != self._table, table
        for version in self._model._versions:
            self._check_replay(source, version, seq, has_changed)

    def _check_replay(self, source: FileSource, version: Model, seq: int, table_too: bool) -> None:
        machines, strands = list(version.machines), version._has_upgrade
        by = f" by {version._title}" if strands else ""
        if version._is_new and not all(map(source.lineage.has, machines)):
            return  # Until it has opened the log, its fields' first defaults are not there.
        try:
            if (replayed := self._replays.get(version)) is None:
                replayed, _ = restore(source, machines, until=seq, use_table=False, strands=strands)
                if replayed.seq != seq:
                    raise Broken(
                        f"event {replayed.seq + 1} was seen, and a replay does not find it"
                    )
                self._witness.check_fold(replayed, f"a replay{by}", version)
                self._replays[version] = replayed
            if not (table_too and source.database.exists()):
                return
            if (found := read_whole(source, machines, seq, False, strands)) is None:
                return
        except Error as error:
            raise Broken(f"the log can't be replayed: {error}") from error
        resumed = found[0]
        self._witness.check_fold(resumed, f"the table plus the tail{by}", version)
        for name, table in replayed.tables.items():
            other = resumed.tables[name]
            _check_alike(table, other, f"the table of {name}{by}")


def _check_alike(replayed: Table, resumed: Table, title: str) -> None:
    """What is left of a state that can't be read means nothing."""
    if odd := replayed.instances.keys() ^ resumed.instances.keys():
        raise Broken(f"{title} and a replay disagree on whether there is a {min(odd)!r}")
    for key, one in replayed.instances.items():
        one, other = one.draft(), resumed.instances[key].draft()
        if one.fault and other.fault:
            for it in (one, other):
                it.state = None
                it.amend(fault=None)
        if one != other:
            raise Broken(f"{title} gives {other!r} for {key!r}, and a replay gives {one!r}")


def _image(folder: Directory, durable: bool, without: str = "") -> _Image:
    image: _Image = {}
    for name, node in (folder._durable if durable else folder.entries).items():
        if isinstance(node, File):
            image[name] = node.durable if durable or node.data == node.durable else bytes(node.data)
        elif name not in ("locks", without):
            image[name] = _image(node, durable, without)
    return image


def mount(image: _Image) -> Drive:
    drive = Drive()

    def fill(folder: Directory, contents: _Image) -> None:
        for name, content in contents.items():
            if isinstance(content, bytes):
                file = folder.entries[name] = File(drive.new_inode())
                file.data, file.durable = bytearray(content), content
            else:
                inner = folder.entries[name] = Directory(drive.new_inode())
                fill(inner, content)
        folder._durable = dict(folder.entries)

    fill(drive.root, image)
    return drive
