"""Commits that share an fsync stay apart."""

import contextlib

from hypothesis import given, settings
from hypothesis import strategies as st

from durafold import Refused, Send
from durafold.log.fold import Fold
from durafold.runtime.commit.batch import Batch
from durafold.runtime.commit.ranks import Ranking
from durafold.runtime.host import Host
from tests.support.machines import Drop, Finish, Want, task

KEYS, NAMES = st.sampled_from("ab"), st.sampled_from("xy")
COMMANDS = st.one_of(*(st.builds(kind, NAMES) for kind in (Want, Drop, Finish)))
COMMITS = st.lists(st.builds(Send, st.just(task), KEYS, COMMANDS), max_size=3)
REFUSED = Send(task, "a", Finish("refused"))


class Still(Host):
    ids = 0

    def microseconds(self):
        return 0

    def new_id(self):
        self.ids += 1
        return str(self.ids)


class EveryClaim:
    def for_commit(self, name, id, effect, revision):
        return "held"


def outcome(commits):
    host, receipts = Still(), []
    batch = Batch(Fold([task]), None, EveryClaim(), {}, host, Ranking({"task": 1}))
    for sends in commits:
        ids = host.ids
        with contextlib.suppress(Refused):
            receipts.append(batch.send(sends, "", ""))
            ids = host.ids
        host.ids = ids
    return receipts, batch.entries, batch.keys, batch.fresh, batch.size, batch.commits


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(COMMITS, max_size=3), COMMITS, st.lists(COMMITS, max_size=3))
def test_a_commit_that_is_refused_halfway_leaves_no_trace_in_its_batch(before, begun, after):
    assert outcome([*before, [*begun, REFUSED], *after]) == outcome([*before, *after])


@settings(deadline=None, derandomize=True, database=None)
@given(st.lists(st.lists(COMMITS, max_size=4), max_size=4))
def test_the_drafts_of_a_batch_are_what_replaying_its_entries_gives(batches):
    fold, host = Fold([task]), Still()
    for commits in batches:
        batch = Batch(fold, None, EveryClaim(), {}, host, Ranking({"task": 1}))
        for sends in commits:
            with contextlib.suppress(Refused):
                batch.send(sends, "", "test")
        if batch.entries:
            fold.apply(batch.entries)
        assert batch.drafts == {name: fold.get(*name) for name in batch.drafts}
