"""Engines and bare writers on a simulated disk."""

import contextlib
import random

import trio

from durafold import Send
from durafold.core.notices import ERASED
from durafold.log.compacting import next_base
from durafold.log.erasure import Target, base_without
from durafold.log.file.folder import Folder
from durafold.log.file.reader import FileSource
from durafold.log.file.store import FileStore
from durafold.log.restore import restore
from durafold.log.table.saving import save
from durafold.runtime.commit.batch import Batch
from durafold.runtime.commit.folder_ledger import FolderLedger
from durafold.runtime.commit.ranks import Ranks
from durafold.runtime.commit.request import Request
from durafold.runtime.erasing import erase_one
from durafold.runtime.front_ends.engine import open_with
from durafold.runtime.front_ends.wiring import Options
from durafold.runtime.host import Host
from durafold.testing.disk import Crash, SimulatedDisk
from tests.support.machines import journal, write

ROOT = "/srv/app/data"
EPOCH = 1_800_000_000


class SeededHost(Host):
    threads = False
    _seeds = iter(range(1 << 60))

    def __init__(self, disk):
        self.disk = disk
        self._random = random.Random(next(self._seeds))

    def caller(self):
        return ""

    def random_bytes(self, size):
        return self._random.randbytes(size)

    def microseconds(self):
        return EPOCH * 10**6


class VirtualHost(SeededHost):
    """Its wall clock follows trio's, plus `offset` seconds."""

    offset = 0

    def microseconds(self):
        return round((EPOCH + self.offset + trio.current_time()) * 1e6)


def simulated(drive, machines, handlers=(), host=None, **options):
    host = host or VirtualHost(SimulatedDisk(drive))
    options.setdefault("close_timeout", 0)  # Closing stands for the end of the process.
    return open_with(Options(ROOT, machines, handlers, host=host, **options))


def die_at(disk, name, error=Crash):
    """Raise `error` in the next call of that name."""

    def before(call, path):
        if call == name:
            disk.before = None
            raise error

    disk.before = before


class Writer:
    """The engine's commit path with no event loop around it, writing to one journal."""

    def __init__(self, disk, root=ROOT, segment_bytes=1000, guest=True):
        host = SeededHost(disk)
        self.store = FileStore(Folder(disk, str(root)), host.new_id, segment_bytes)
        try:
            assert self.store.prepare()
            ranks = Ranks(self.store, [journal], (), host, 0, guest)
            self.ledger = FolderLedger(self.store, [journal], (), host, ranks)
            self.ledger.catch_up()
        except BaseException:
            self.store.close()
            raise

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.ledger.close()

    @property
    def lines(self):
        return self.ledger.view.fold.state(journal, "k").lines

    def _commit(self, work, *args):
        request = Request(work, args)
        self.ledger.commit([request])
        assert request.settled
        return request.unwrap()

    def write(self, *lines, key="k"):
        self._commit(Batch.send, [Send(journal, key, write(*lines))], "", "")

    def erase(self, key):
        """Only the event, and the note that a scrub is owed."""
        return self._commit(erase_one, (journal.name, key), False, "", 0)

    def scrub(self):
        """The store's share of it, which leaves the table as it is."""
        store, after = self.store, self.store.first_seq() - 1
        with contextlib.closing(store.upkeep()) as upkeep:
            targets = {
                (it.machine, it.key): Target(it.seq, [after + 1, it.seq])
                for chunk in store.reader(after).chunks()
                for it in chunk
                if it.type == ERASED
            }
            last = max((it.seq for it in targets.values()), default=0)
            self._commit(lambda batch: store.seal(last - 1))
            upkeep.scrub(targets)
            if (base := store.base()) and (new := base_without(base, targets)):
                upkeep.draft(new)
                upkeep.install()
            upkeep.sweep()
            upkeep.drop_copies()
            self._commit(lambda batch: store.note_erasing(None))

    def save(self):
        save(self.ledger.view.fold, EPOCH * 10**6)

    def compact(self, keep_bytes=0, sweep=True):
        with contextlib.closing(self.store.upkeep()) as upkeep:
            seq = self._commit(lambda batch: self.store.compaction_point(keep_bytes))
            if seq >= self.store.first_seq():
                with next_base(self.store, [journal], seq, EPOCH * 10**6) as base:
                    upkeep.draft(base)
                self._commit(lambda batch: upkeep.install())
            if sweep:
                upkeep.sweep()


def read_lines(disk, root=ROOT, use_table=False):
    source = FileSource(Folder(disk, str(root)))
    return restore(source, [journal], use_table=use_table)[0].state(journal, "k").lines
