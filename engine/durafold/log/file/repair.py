"""Cuts a damaged file log back to its longest sound beginning, keeping a copy of the rest.

A list of revisions that is damaged or lost costs no event: placeholders take its place.
"""

import contextlib
import itertools
import os

import msgspec
from msgspec import Struct

from durafold.core.errors import CorruptLog, Refused
from durafold.log.entry import Entry
from durafold.log.file import frames
from durafold.log.file.disk import install, opened, read_file, storage_error
from durafold.log.file.folder import Folder, Header, Place, revisions_frame, watermark_frame
from durafold.log.file.ownership import require_own_log
from durafold.log.file.reader import FileSource
from durafold.log.named_revisions import NamedRevisions
from durafold.log.revisions import FIRST, Lineage, Revision

_decode_entries = msgspec.json.Decoder(Entry).decode_lines


class Cut(Struct, frozen=True):
    """The bytes of one file from `offset` on."""

    file: str
    offset: int
    size: int


class Repair(Struct):
    damage: CorruptLog
    kept: int
    """The last event that stays."""
    cuts: list[Cut]
    """Empty if only the list of revisions is damaged."""
    legible: list[Entry]
    """The events in `cuts` that can still be read. Gaps in their `seq` are events that can't."""
    copy: str = ""
    """The folder that has the changed files as they were; empty after a dry run."""
    placeholders: list[Revision] | None = None
    """For the revisions that are lost. None if the list of them is sound."""


class _WithoutRevisions(Folder):
    """Lets the events be checked, whatever has become of the list of revisions."""

    def read_revisions(self, log: str) -> Lineage:
        return self.lineage


def repair(folder: Folder, dry_run: bool = False) -> Repair | None:
    """None if the log is not damaged."""
    disk = folder.disk
    if not dry_run:
        require_own_log(folder)
    try:
        with contextlib.ExitStack() as stack:
            for path in () if dry_run else (folder.log, folder.root):
                lock = stack.enter_context(opened(disk, path, os.O_RDONLY | os.O_DIRECTORY))
                if not disk.try_lock(lock):
                    holder = disk.lock_holder(lock) or "another process"
                    raise Refused("log_in_use", f"{holder} has this log open: stop it first")
            return _repair(folder, dry_run)
    except OSError as error:
        raise storage_error(error, f"repair the log in {folder.root}") from error


def _repair(folder: Folder, dry_run: bool) -> Repair | None:
    of_events = _find_damage(folder)
    header, end, kept, named = _sound_beginning(folder)
    known, of_revisions = _check_revisions(folder, header.log, named)
    if (damage := of_events or of_revisions) is None:
        return None
    plan = Repair(damage, kept, [], [])
    if of_events is not None:
        plan.cuts, plan.legible = _cuts(folder, end), _legible(folder, header.log, end)
    if of_revisions is not None:
        plan.placeholders = _placeholders(known, named)
    if not dry_run:
        plan.copy = _keep_copy(folder, plan.cuts)
        if plan.placeholders is not None:
            mended = revisions_frame(header.log, [*known.revisions, *plan.placeholders])
            install(folder.disk, folder.revisions_path, mended)
        if plan.cuts:
            _restart_the_scrub(folder)
            _cut(folder, header.log, end, plan.cuts)
    return plan


def _check_revisions(
    folder: Folder, log: str, named: NamedRevisions
) -> tuple[Lineage, CorruptLog | None]:
    """Those that can still be read, and what is wrong with them."""
    try:
        known = Folder(folder.disk, folder.root).read_revisions(log)  # Past what `folder` has kept.
    except CorruptLog as damage:
        return Lineage(), damage
    problem = named.problem(known)
    return known, CorruptLog(folder.revisions_path, 0, problem) if problem else None


def _placeholders(known: Lineage, named: NamedRevisions) -> list[Revision]:
    """They match no code, so whatever opens the log next outranks all that the events name."""
    return [
        Revision(machine, number)
        for machine, highest in sorted(named.highest.items())
        for number in range(FIRST, highest + 1)
        if all(it.number != number for it in known.of(machine))
    ]


def _find_damage(folder: Folder) -> CorruptLog | None:
    source = FileSource(_WithoutRevisions(folder.disk, folder.root))
    try:
        if (base := source.base()) is not None:
            base.check()
        for _ in source.reader(source.first_seq() - 1).chunks():
            pass
        # Under our own lock, a reader stops at the watermark.
        source.tail()
    except CorruptLog as damage:
        return damage
    return None


def _sound_beginning(folder: Folder) -> tuple[Header, Place, int, NamedRevisions]:
    try:
        named = NamedRevisions(FileSource(folder).base())
        base, mark = folder.base_header(), folder.watermark()
        header = folder.header(base.segment if base else 1)
        known = base.log if base else header.log
        if mark and any(it.log == mark.log for it in _headers(folder)):
            known = mark.log
        if (header.log, header.first) != (known, base.seq + 1 if base else 1):
            raise CorruptLog(folder.path(header.segment), 0, "it belongs to another log")
    except CorruptLog as damage:
        raise Refused(
            "beyond_repair",
            f"all history rests on {damage.file}, and {damage.problem}. A repair would keep "
            "nothing: restore that file from a backup, or move the data folder away to start anew",
        ) from None
    while True:
        offset, seq = header.start().offset, header.first - 1
        data = read_file(folder.disk, folder.path(header.segment), offset)
        following = None
        sound = data[: frames.sound_length(data, header.seed())]
        events, seal = frames.split_seal(sound)
        offset, seq = offset + len(events), seq + events.count(b"\n")
        named.take(_decode_entries(events))
        if seal is not None:
            with contextlib.suppress(CorruptLog):
                following = folder.successor(header, seal)
        if following is None or following.first != seq + 1:
            return header, Place(header.segment, offset), seq, named
        header = following


def _headers(folder: Folder) -> list[Header]:
    found = []
    for number in folder.numbers():
        with contextlib.suppress(CorruptLog):
            found.append(folder.header(number))
    return found


def _cuts(folder: Folder, end: Place) -> list[Cut]:
    cuts = []
    for number in folder.numbers():
        if number >= end.segment:
            offset = end.offset if number == end.segment else 0
            size = len(read_file(folder.disk, folder.path(number), offset).rstrip(b"\0"))
            cuts.append(Cut(folder.path(number), offset, size))
    return cuts


def _legible(folder: Folder, log: str, end: Place) -> list[Entry]:
    entries: list[Entry] = []
    for header in _headers(folder):
        if header.log == log and header.segment >= end.segment:
            offset = end.offset if header.segment == end.segment else 0
            data = read_file(folder.disk, folder.path(header.segment), offset)
            for _, body in frames.sound_frames(data, offset, header.salt):
                if not body.startswith(frames.SEAL):
                    entries += _decode_entries(body)
    return entries


def _keep_copy(folder: Folder, cuts: list[Cut]) -> str:
    disk = folder.disk
    for number in itertools.count(1):
        copy = os.path.join(folder.root, f"before-repair-{number}")
        with contextlib.suppress(FileExistsError):
            disk.make_folder(copy)
            break
    for path in [*(cut.file for cut in cuts), folder.watermark_path, folder.revisions_path]:
        with contextlib.suppress(FileNotFoundError):
            install(disk, os.path.join(copy, os.path.basename(path)), read_file(disk, path))
    disk.sync_folder(folder.root)
    return copy


def _restart_the_scrub(folder: Folder) -> None:
    """The note of one may count from past the cut. An empty note stands for the whole log."""
    with (
        contextlib.suppress(FileNotFoundError),
        opened(folder.disk, folder.erasing_path, os.O_WRONLY | os.O_TRUNC | os.O_NOFOLLOW) as fd,
    ):
        folder.disk.sync(fd)


def _cut(folder: Folder, log: str, end: Place, cuts: list[Cut]) -> None:
    """A crash on the way leaves a log that is repaired or still refused, and can be repaired."""
    disk = folder.disk
    for cut in cuts[1:]:
        disk.remove(cut.file)
    with opened(disk, cuts[0].file, os.O_WRONLY) as fd:
        disk.truncate(fd, end.offset)
        disk.sync(fd)
    install(disk, folder.watermark_path, watermark_frame(log, end))
