"""Looks at copies of the simulated drive, since even a reader may sync the real one."""

import itertools
from collections.abc import Iterator

from durafold.core.errors import Error, LogMissing
from durafold.log.entry import Entry
from durafold.log.file.folder import Folder
from durafold.log.file.reader import FileSource
from durafold.log.fold import Table
from durafold.log.restore import restore
from durafold.testing.disk import SimulatedDisk
from durafold.testing.drive import Directory, Drive, File
from durafold.testing.model import Broken, Model
from durafold.testing.witness import Witness

ROOT = "/data"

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
        self._replayed: tuple[int, _Image] | None = None

    def durable_after(self, seq: int, who: str) -> list[Entry]:
        """What the witness has not seen up to `seq`. All of it must outlive a power cut now."""
        image = _image(self._drive.root, durable=True)
        if image != self._platter:
            try:
                self._durable = read_all(source_on(_mount(image)))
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
            if seen != entry:
                raise Broken(f"event {seen.seq} was seen as {seen.type}, but not so in {where}")

    def check_replay(self) -> None:
        """A full replay, and the table plus the tail, both give what the witness has."""
        seq, image = self._witness.seq, _image(self._drive.root, durable=False)
        if not seq or self._replayed == (seq, image):
            return
        self._replayed = (seq, image)
        for version in self._model._versions:
            self._check_replay(source_on(_mount(image)), version, seq)

    def _check_replay(self, source: FileSource, version: Model, seq: int) -> None:
        machines, strands = list(version.machines), version._has_upgrade
        by = f" by {version._title}" if strands else ""
        if not all(map(source.read_revisions().has, machines)) and version._is_new:
            return  # Until it has opened the log, its fields' first defaults are not there.
        try:
            replayed, _ = restore(source, machines, until=seq, use_table=False, strands=strands)
            if replayed.seq != seq:
                raise Broken(f"event {replayed.seq + 1} was seen, and a replay does not find it")
            self._witness.check_fold(replayed, f"a replay{by}", version)
            if not source.database.exists():
                return
            resumed, _ = restore(source, machines, until=seq, strands=strands)
        except Error as error:
            raise Broken(f"the log can't be replayed: {error}") from error
        self._witness.check_fold(resumed, f"the table plus the tail{by}", version)
        for name, table in replayed.tables.items():
            other = resumed.tables[name]
            if strands:
                _check_alike(table, other, f"the table of {name}{by}")
            elif table.instances != other.instances:
                raise Broken(f"the table of {name} has other failures than a replay")


def _check_alike(replayed: Table, resumed: Table, title: str) -> None:
    """What is left of a state that can't be read means nothing."""
    for key, one in replayed.instances.items():
        one, other = one.draft(), resumed.instances[key].draft()
        if one.fault and other.fault:
            for it in (one, other):
                it.state = None
                it.amend(fault=None)
        if one != other:
            raise Broken(f"{title} gives {other!r} for {key!r}, and a replay gives {one!r}")


def _image(folder: Directory, durable: bool) -> _Image:
    image: _Image = {}
    for name, node in (folder._durable if durable else folder.entries).items():
        if isinstance(node, File):
            image[name] = node.durable if durable else bytes(node.data)
        elif name != "locks":
            image[name] = _image(node, durable)
    return image


def _mount(image: _Image) -> Drive:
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
