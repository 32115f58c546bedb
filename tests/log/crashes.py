"""Stops a script at every I/O call, and checks its promises after every way of going on.

After each stop the power is cut at once, or the process is killed and another carries on, itself
stopped at every call, or both.
"""

import contextlib
import itertools
import random
from unittest import mock

from durafold import CorruptLog, LogMissing
from durafold.core.notices import ERASED, PLACEHOLDER
from durafold.log.erasure import Erasing
from durafold.log.file.disk import install
from durafold.log.file.folder import FORMAT, Folder
from durafold.log.file.reader import FileSource
from durafold.log.file.repair import repair
from durafold.log.file.store import FileStore
from durafold.projections import InFile, Projection
from durafold.testing.disk import Crash, Drive, SimulatedDisk
from durafold.testing.drive import everything, nothing_unsynced
from tests.support.hosts import ROOT, SeededHost, Writer, die_at, read_lines
from tests.support.machines import journal

_CHANGES = {"open", "write", "truncate", "sync", "sync_folder", "make_folder", "rename", "remove"}
GONE, SECRET = "gone", "SECRET"
_COUNT = Projection("count", int, lambda count, record: count + 1)


class Promises:
    def __init__(self):
        self.known = ()
        """The history that was acknowledged or read."""
        self.in_flight = ()
        """Commits that may be in the log."""
        self.kept = ()
        """Bytes that some file must hold."""
        self.vouched = False
        """Whether damage to the last frame must be noticed."""
        self.damaged = False
        self.projected = ()
        """The positions that the projection's file may hold."""
        self.revised = False
        """Whether an event rests on the log's first revision."""
        self.first_seq = 1
        """Compaction has come at least so far."""
        self.erased = ""
        """How far the erasure of GONE is: "perhaps", "committed", "unnoted" or "scrubbed"."""

    def copy(self):
        twin = Promises()
        vars(twin).update(vars(self))
        return twin

    def saw(self, lines):
        assert lines[: len(self.known)] == self.known, "an event that was seen has vanished"
        assert len(set(lines)) == len(lines), "an event is there twice"
        rest = lines[len(self.known) :]
        for commit in self.in_flight:
            rest = rest[len(commit) :] if rest[: len(commit)] == commit else rest
        assert not rest, "the log has half a commit, or one that nobody made"
        self.known = lines

    def write(self, writer, *lines):
        self.vouched = False
        self.in_flight += (lines,)
        writer.write(*lines)
        self.saw(writer.lines)

    def check(self, drive):
        files = [bytes(file.data) for _, file in drive.files()]
        for data in self.kept:
            assert any(data in file for file in files), "bytes that were to be kept are gone"
        if self.vouched:
            _check_damage_is_noticed(drive.clone())
        if self.projected:
            keeper = _keeper(SimulatedDisk(drive))
            position = keeper.begin(_COUNT)
            assert position in self.projected, "a projection has lost a commit"
            assert position is None or keeper.load(_COUNT) == int(position)
        if self.revised:
            source = FileSource(Folder(SimulatedDisk(drive), ROOT))
            assert source.read_revisions().has(journal), "a revision has vanished"
            assert source.folder.chain()[-1].durafold == FORMAT, "the migration was undone"
        mine = self.copy()
        try:
            with contextlib.suppress(*[] if self.known else [LogMissing]):
                mine.saw(read_lines(SimulatedDisk(drive)))
        except CorruptLog:
            assert self.damaged, "an honest crash was refused"
            repair(Folder(SimulatedDisk(drive), ROOT))
        with Writer(SimulatedDisk(drive)) as writer:
            mine.saw(writer.lines)
            owed = writer.store.erasing()
            assert not owed or owed.after <= writer.store.last_seq(), "erasures would be skipped"
            mine.write(writer, "afterwards")
            assert writer.store.first_seq() >= self.first_seq, "a compaction was undone"
            if self.erased:
                _check_erasure(drive, writer, self.erased)
        assert read_lines(SimulatedDisk(drive)) == mine.known


def secrets_in(drive):
    return [path for path, file in drive.files() if SECRET.encode() in file.data]


def _check_erasure(drive, writer, stage):
    store = writer.store
    base = store.base()
    entries = [it for chunk in store.reader(store.first_seq() - 1).chunks() for it in chunk]
    types = ["Written"] * bool(base and base.only(journal.name, GONE).instances)
    types += [it.type for it in entries if it.key == GONE]
    order = ["Written", PLACEHOLDER, ERASED]
    assert types == sorted(types, key=order.index), "an event follows a placeholder"
    if ERASED not in types:
        assert stage == "perhaps" and set(types) == {"Written"}, "an erasure was undone"
    elif secrets_in(drive):
        assert stage != "scrubbed", "erased bytes have come back"
        owed = store.erasing()
        assert owed and owed.after < next(it.seq for it in entries if it.type == ERASED)
        assert owed.after or stage == "unnoted", "the whole log would be searched"
        writer.scrub()
        assert not secrets_in(drive)


def _check_damage_is_noticed(drive):
    files = [f for path, f in drive.files(ROOT + "/log") if b'"seq"' in f.data and ".log" in path]
    assert files, "the events have vanished"
    file = files[-1]
    file.data[file.data.rindex(b'"seq"')] ^= 1
    with contextlib.suppress(CorruptLog):
        read_lines(SimulatedDisk(drive))
        raise AssertionError("damage to a cleanly closed log went unnoticed")


def power_cuts(drive, most, chance):
    """Every outcome of a power cut if there are at most `most`; else the extremes and a sample."""
    counts = []
    drive.clone().power_cut(lambda count: counts.append(count) or count - 1)
    picks = list(itertools.islice(itertools.product(*map(range, counts)), most + 1))
    if len(picks) <= most:
        choosers = [lambda count, it=iter(pick): next(it, 0) % count for pick in picks]  # noqa: B008
    else:
        choosers = [nothing_unsynced, everything, *[chance.randrange] * (most - 2)]
    for choose in choosers:
        after = drive.clone()
        after.power_cut(choose)
        yield after


class Crashes:
    def __init__(self, disk_type=SimulatedDisk):
        self.disk_type = disk_type
        self.outcomes = 0
        self._chance = random.Random(0)
        self._checked = set()

    def stops(self, drive, promises, script):
        """The drive and the promises as they stand before each call, and at the end.

        A call that only reads leaves the drive as it was, so it adds no new stop."""
        stops, changed = [], [True]

        def before(call, path):
            if changed[0]:
                stops.append((drive.clone(), promises.copy()))
            changed[0] = call in _CHANGES and (call != "open" or not _exists(drive, path))

        disk = self.disk_type(drive)
        disk.before = before
        script(disk, promises)
        disk.kill()
        return [*stops, (drive.clone(), promises.copy())]

    def run(self, prepare, script, carrying_on=True):
        drive, promises = Drive(), Promises()
        prepare(drive, promises)
        for stopped, promised in self.stops(drive, promises, script):
            self._cut_power(stopped, promised, 32)
            rebooted = stopped.clone()
            rebooted.power_cut(self._chance.randrange)
            for start in (stopped, rebooted) if carrying_on and not promised.damaged else ():
                for again, still in self.stops(start.clone(), promised.copy(), carry_on):
                    self._cut_power(again, still, 4)

    def _cut_power(self, drive, promises, most):
        for after in power_cuts(drive, most, self._chance):
            files = tuple((path, bytes(file.data)) for path, file in after.files())
            if (outcome := (files, *vars(promises).values())) not in self._checked:
                self._checked.add(outcome)
                self.outcomes += 1
                promises.check(after)


def _exists(drive, path):
    with contextlib.suppress(OSError):
        return drive.find(path)
    return False


def carry_on(disk, promises):
    with contextlib.suppress(LogMissing):
        promises.saw(read_lines(disk))
    writer = Writer(disk)
    promises.saw(writer.lines)
    writer.compact(keep_bytes=1 << 30)  # Only removes what an interrupted compaction left.
    promises.write(writer, "carried on")


def _nothing(drive, promises):
    pass


def _history(commits):
    def prepare(drive, promises):
        writer = Writer(disk := SimulatedDisk(drive))
        for number in range(commits):
            promises.write(writer, f"old {number}")
        disk.kill()

    return prepare


def _creating(disk, promises):
    promises.write(Writer(disk), "first")


def _appending(disk, promises):
    promises.write(Writer(disk), "a" * 300, "b" * 300)


def _recovering_a_whole_frame(drive, promises):
    _history(1)(drive, promises)
    writer = Writer(disk := SimulatedDisk(drive))
    die_at(disk, "sync")
    with contextlib.suppress(Crash):
        promises.write(writer, "unsynced")


def _opening(disk, promises):
    promises.saw(Writer(disk).lines)


def _torn(drive, promises):
    _history(1)(drive, promises)
    file = drive.find(ROOT + "/log/00000001.log")
    promises.kept = (b'{"seq":2,"at":"a torn frame',)
    file.write(promises.kept[0], len(file.data.rstrip(b"\0")))
    file.flush(everything)


def _rolling(disk, promises):
    writer = Writer(disk)
    promises.write(writer, "in the second segment")
    assert writer.store.folder.numbers() == [1, 2]


def _of_format_1(commits):
    def prepare(drive, promises):
        with mock.patch("durafold.log.file.store.FORMAT", 1):
            _history(commits)(drive, promises)

    return prepare


def _revision_unsynced(drive, promises):
    _history(1)(drive, promises)
    writer = Writer(disk := SimulatedDisk(drive), guest=False)
    die_at(disk, "sync_folder")
    with contextlib.suppress(Crash):
        writer.write("never")


def _revising(disk, promises):
    promises.write(Writer(disk, guest=False), "of the first revision")
    promises.revised = True


def _only_revising(disk, promises):
    """Without the `attend` that follows in an engine, which syncs the folder too."""
    with Writer(SimulatedDisk(Drive()), guest=False) as elsewhere:
        elsewhere.write("revised")
        revisions = list(elsewhere.store.read_revisions().revisions)
    writer = Writer(disk)
    writer._commit(lambda batch: writer.store.add_revisions(revisions))
    promises.revised = True


def _saving(disk, promises):
    Writer(disk).save()


def _compacting(disk, promises):
    writer = Writer(disk)
    writer.compact()
    assert writer.store.folder.numbers() == [3]


def _installing_a_base(disk, promises):
    Writer(disk).compact(sweep=False)
    promises.first_seq = 3


def _die_after_renaming(disk, suffix):
    def before(call, path):
        if call == "rename" and path.endswith(suffix):
            die_at(disk, "sync_folder")

    disk.before = before


def _with_secrets(drive, promises, segments=1):
    """The last segment has a durable watermark in it."""
    with Writer(SimulatedDisk(drive)) as writer:
        for number in range(segments):
            if number:
                writer._commit(lambda batch: writer.store.seal(batch.store.to_scrub()[1]))
            writer.write(SECRET * 9, key=GONE)
            promises.write(writer, f"old {number}")
    drive.power_cut(everything)


def _erasing(disk, promises):
    writer, promises.erased = Writer(disk), "perhaps"
    assert writer.erase(GONE)
    promises.erased = "committed"


def _to_scrub(drive, promises):
    _with_secrets(drive, promises, 2)
    _erasing(disk := SimulatedDisk(drive), promises)
    disk.kill()


def _scrubbing(disk, promises):
    Writer(disk).scrub()
    promises.erased = "scrubbed"


def _scrub_unsynced(drive, promises):
    _to_scrub(drive, promises)
    writer = Writer(disk := SimulatedDisk(drive))
    _die_after_renaming(disk, "2.log")
    with contextlib.suppress(Crash):
        writer.scrub()


def _to_scrub_from_the_base(drive, promises):
    _with_secrets(drive, promises)
    with Writer(SimulatedDisk(drive)) as writer:
        writer.compact()
    _erasing(disk := SimulatedDisk(drive), promises)
    disk.kill()


def _with_copies(drive, promises):
    _to_scrub(drive, promises)
    Writer(disk := SimulatedDisk(drive)).scrub()
    for folder in ("snapshots", "log.loading"):
        disk.make_folder(f"{ROOT}/{folder}")
    for name in ("log/torn-1", "log/00000001.log.tmp", "snapshots/a", "log.loading/base"):
        install(disk, f"{ROOT}/{name}", SECRET.encode())
    install(disk, ROOT + "/log/erasing", b"garbled")
    promises.erased = "unnoted"
    disk.sync_folder(ROOT)
    drive.power_cut(everything)


def _closing(disk, promises):
    with Writer(disk) as writer:
        promises.write(writer, "last")
    promises.vouched = True


def _damaged(drive, promises):
    _history(8)(drive, promises)
    with Writer(SimulatedDisk(drive)) as writer:
        writer._commit(lambda batch: writer.store.note_erasing(Erasing(8, 9)))
    file = drive.find(ROOT + "/log/00000001.log")
    file.write(b"X", file.data.index(b"old 2"))
    file.flush(everything)
    promises.kept = (b"old 3", b"old 7")
    promises.known, promises.in_flight, promises.damaged = promises.known[:2], (), True


def _repairing(disk, promises):
    assert repair(Folder(disk, ROOT)).kept == 2
    promises.damaged, promises.vouched = False, True


def _revisions_damaged(drive, promises):
    with Writer(SimulatedDisk(drive), guest=False) as writer:
        promises.write(writer, "of the first revision")
    drive.find(ROOT + "/log/revisions").write(b"X", 10)
    drive.power_cut(everything)
    promises.damaged = True


def _mending_revisions(disk, promises):
    assert repair(Folder(disk, ROOT)).placeholders
    promises.damaged = False


def _empty(drive, promises):
    Writer(SimulatedDisk(drive)).ledger.close()
    drive.power_cut(everything)


def _importing(kept):
    """Of a log whose first events are in its base, and whose last `kept` are not."""

    def script(disk, promises):
        with Writer(elsewhere := SimulatedDisk(Drive())) as writer:
            writer.write("in the base")
            writer.compact()
            for number in range(kept):
                writer.write(f"imported {number}")
            lines = writer.lines
        source = FileSource(Folder(elsewhere, ROOT))
        base = source.base()
        promises.in_flight = (lines,)
        with contextlib.closing(FileStore(Folder(disk, ROOT), SeededHost(disk).new_id)) as store:
            store.load(source.identity(), base.copy(), source.reader(base.seq).chunks())
        promises.saw(lines)
        promises.vouched = kept > 0

    return script


def _keeper(disk):
    keeper = InFile(ROOT + "/count.json")
    keeper._disk = disk
    return keeper


def _projecting(disk, promises):
    promises.projected = (None,)
    for count in (1, 2):
        promises.projected += (str(count),)
        _keeper(disk).commit(_COUNT, str(count), count)
        promises.projected = (str(count),)


SCRIPTS = {
    "creation": (_nothing, _creating),
    "append": (_history(1), _appending),
    "recovery of an unsynced frame": (_recovering_a_whole_frame, _opening),
    "recovery of a torn frame": (_torn, _opening),
    "segment roll": (_history(6), _rolling),
    "a revision": (_history(1), _only_revising),
    "migration": (_of_format_1(2), _revising),
    "migration of an empty log": (_of_format_1(0), _revising),
    "a revision that a dead process added": (_revision_unsynced, _revising),
    "saving the table": (_history(2), _saving),
    "compaction": (_history(8), _compacting),
    "a base that is not swept": (_history(2), _installing_a_base),
    "erasure": (_with_secrets, _erasing),
    "deleting copies": (_with_copies, _scrubbing),
    "scrub": (_to_scrub, _scrubbing),
    "a scrub that a dead process began": (_scrub_unsynced, _scrubbing),
    "scrub of the base": (_to_scrub_from_the_base, _scrubbing),
    "close": (_history(1), _closing),
    "repair": (_damaged, _repairing),
    "repair of the revisions": (_revisions_damaged, _mending_revisions),
    "import": (_empty, _importing(2)),
    "import of a base alone": (_nothing, _importing(0)),
    "projection": (_history(1), _projecting),
}
