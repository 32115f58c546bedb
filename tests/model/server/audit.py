"""Judges what engines did and said against one serial history.

A trigger copies each event as it is inserted, so neither erasure nor compaction hides any.
"""

import json
import math
import re
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from types import SimpleNamespace
from typing import Any, NamedTuple

from durafold import LockTimeout, OutcomeUnknown, Refused, StorageError
from tests.model.server.accounts import SMALL, Account, Finished, Moved, decide, evolve, pending

_EVENTS = {"Moved": Moved, "Finished": Finished}
_SENDERS_MARK = re.compile(r"m\d+\.\d")
_KEEP_HISTORY = """
    CREATE TABLE {}.history (
        n serial, transaction bigint, at float8, sessions bigint[], entry text
    );
    CREATE FUNCTION {}.copy_event() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        INSERT INTO history VALUES (
            DEFAULT, txid_current(), extract(epoch FROM clock_timestamp()),
            ARRAY(SELECT id FROM sessions), new.entry
        );
        RETURN NULL;
    END $$;
    CREATE TRIGGER copying AFTER INSERT ON {}.events FOR EACH ROW EXECUTE FUNCTION {}.copy_event()
"""


class Violation(AssertionError):
    pass


def require(holds, guarantee, details):
    if not holds:
        raise Violation(f"not true that {guarantee}: {details}")


@dataclass
class Call:
    kind: str
    mark: str
    """The cause of its events."""
    key: str = ""
    sends: list = field(default_factory=list)
    """Keys, with commands."""
    id: str | None = None
    force: bool = False
    began: float = 0.0
    ended: float = math.inf
    result: Any = None
    error: Exception | None = None
    is_cancelled: bool = False

    @property
    def outcome(self):
        if self.error is not None:
            return self.error.code
        return "cancelled" if self.is_cancelled else "done"

    @property
    def is_usual(self):
        return isinstance(self.error, Refused | StorageError | LockTimeout | OutcomeUnknown)

    @property
    def is_answered(self):
        return self.outcome == "done" or isinstance(self.error, Refused)


@dataclass
class Run:
    """Of a handler."""

    mark: str
    id: str
    is_uncertain: bool
    claim: Any
    rivals: list = field(default_factory=list)
    is_over: bool = False

    @property
    def is_holding(self):
        return not self.is_over and self.claim.valid()


class Row(NamedTuple):
    transaction: int
    at: float
    """When it was inserted. All earlier transactions were visible by then."""
    sessions: list[int]
    entry: dict


class Moment(NamedTuple):
    """Between two commits."""

    seq: int
    states: dict[str, tuple[Account, int]]
    """With versions. A key that has only command ids is at version 0."""
    ids: dict[str, list | None]
    """What each has answered, or None once that is erased."""
    owed: dict[str, str]
    """The key of each effect. It lags behind `pending` where lower code has taken a command."""


def keep_history(place):
    place.sql(_KEEP_HISTORY)


def read_history(place):
    rows = place.sql("SELECT transaction, at, sessions, entry FROM {}.history ORDER BY n")
    return [Row(*it[:3], json.loads(it[3])) for it in rows]


def unfinished(history, calls):
    last = _replay(_commits(history), {it.mark: it for it in calls})[-1]
    return [*last.owed, *(it for state, _ in last.states.values() for it in pending(state))]


def has_parked(history):
    notices = (it.entry for it in history if "idempotency_key" in it.entry["data"])
    last = {it["data"]["idempotency_key"]: it["type"] for it in notices}
    closed = {it for row in history for it in row.entry.get("closed", ())}
    return any(it == "durafold.EffectParked" and id not in closed for id, it in last.items())


def check_erasures(place, history, calls):
    done = {it.mark for it in calls if it.kind == "erase" and it.result}
    ends = {it.entry["key"]: it.entry["seq"] for it in history if it.entry.get("cause") in done}
    erased = [it.entry for it in history if it.entry["seq"] < ends.get(it.entry["key"], 0)]
    marks = {it["data"].get("mark") for it in erased}
    tables = "SELECT tablename FROM pg_tables WHERE schemaname = '{}' AND tablename <> 'history'"
    for (table,) in place.sql(tables) if marks else ():
        text = "convert_from(data, 'UTF8')" if table == "base_parts" else "t::text"
        left = marks & set(
            _SENDERS_MARK.findall(str(place.sql(f"SELECT {text} FROM {{}}.{table} t")))
        )
        require(not left, "an erasure leaves nothing", f"{table} has {left}")


def lagging(history, feeds):
    return [
        (key, after, len(records))
        for key, after, records in feeds
        if len(records) < sum(key in (None, it.entry["key"]) for it in history[after:])
    ]


def check(history, calls, runs, feeds):
    seqs = [it.entry["seq"] for it in history]
    require(seqs == list(range(1, len(seqs) + 1)), "seq has no gaps", seqs)
    commits = _commits(history)
    moments = _replay(commits, {it.mark: it for it in calls})
    _check_calls(history, commits, moments, calls)
    _check_runs(history, runs)
    if not any(it.kind in ("erase", "compact", "discard") for it in calls):
        _check_watches(history, calls)
    for key, after, records in feeds:
        due = [it.entry for it in history[after:] if key in (None, it.entry["key"])]
        got = [(it.seq, it.key) for it in records]
        wanted = [(it["seq"], it["key"]) for it in due[: len(got)]]
        require(got == wanted, "subscribers see one order", f"{got} is not {wanted}")
        for record, entry in zip(records, due, strict=False):
            is_same = record.data == entry["data"] or record.type == "durafold.Placeholder"
            require(is_same, "subscribers see one order", f"{record} is not {entry}")


def _commits(history):
    entries = (it.entry for it in history)
    return [list(some) for _, some in groupby(entries, lambda it: it.get("commit") or it["seq"])]


def _replay(commits, calls):
    moments, named = [Moment(0, {}, {}, {})], {}
    for commit in commits:
        before, first = moments[-1], commit[0]
        states, ids, owed = dict(before.states), dict(before.ids), dict(before.owed)
        if first.get("cause", "").startswith("effect:"):
            require(first["cause"][7:] in owed, "no late result is taken", first)
        for entry in commit:
            state, version = states.setdefault(key := entry["key"], (Account(), 0))
            owed |= {it["id"]: key for it in entry.get("opened", ())}
            owed = {id: its for id, its in owed.items() if id not in entry.get("closed", ())}
            if entry["type"] in _EVENTS:
                event = _EVENTS[entry["type"]](**entry["data"])
                details = f"{entry} follows {state.last!r}"
                require(event.seen == state.last, "commits are serializable", details)
                states[key] = evolve(state, event), version + 1
            elif entry["type"] == "durafold.Erased":
                del states[key]
                ids |= {id: None for id, keys in named.items() if key in keys}
        if id := first.get("command_id"):
            require(id not in ids, "a command id commits once", commit)
            sends = calls[first["cause"]].sends
            ids[id], named[id] = _decided(sends, before), {key for key, _ in sends}
        moments.append(Moment(commit[-1]["seq"], states, ids, owed))
    return moments


def _decided(sends, moment):
    """The marks of its events and the version, for each. Or the refusal."""
    states, answers = dict(moment.states), []
    for key, command in sends:
        state, version = states.get(key, (Account(), 0))
        try:
            events = decide(state, command, SimpleNamespace(key=key, now=0.0))
        except Refused as error:
            return str(error)
        for event in events:
            state, version = evolve(state, event), version + 1
        states[key] = state, version
        answers.append(([(it.mark, it.seen) for it in events], version))
    return answers


def _told(call):
    if call.error is not None:
        return str(call.error) if call.error.code == "overdrawn" else call.error.code
    if call.kind == "send":
        answers = [([(it.mark, it.seen) for it in one.events], one.version) for one in call.result]
        return ("again", answers) if call.result[0].duplicate else answers
    return call.result


def _expected(call, moment):
    state, version = moment.states.get(call.key, (Account(), 0))
    match call.kind:
        case "send" if call.id in moment.ids:
            return ("again", moment.ids[call.id]) if moment.ids[call.id] else "erased"
        case "send":
            return _decided(call.sends, moment)
        case "get":
            return state if version else None
        case "find":
            return state if version and state.balance in SMALL else None
        case "wait":
            return state
        case "erase" if call.key in moment.owed.values() and not call.force:
            return "effects_pending"
        case "erase":
            return call.key in moment.states


def _appends(call, told):
    if call.kind == "send" and isinstance(told, list):
        return bool(call.id) or any(events for events, _ in told)
    return told is True


def _check_calls(history, commits, moments, calls):
    made, acknowledged = defaultdict(list), []
    for n, commit in enumerate(commits):
        made[commit[0].get("cause")].append(n)
    for call in calls:
        if call.is_answered and made[call.mark]:
            acknowledged.append((call.ended, commits[made[call.mark][-1]][-1]["seq"]))
    starts = [next(rows) for _, rows in groupby(history, lambda it: it.transaction)]
    visible = [*acknowledged, *((it.at, it.entry["seq"] - 1) for it in starts)]
    for call in calls:
        require(call.error is None or call.is_usual, "only the links fail", call)
        if call.kind in ("retry", "compact", "discard", "watch"):
            continue
        require(len(its := made[call.mark]) <= 1, "a call commits once", call)
        if its:
            _check_commit(call, commits[its[0]], moments[its[0]])
        elif call.is_answered:
            told = _told(call)
            require(not _appends(call, told), "what is acknowledged is in the log", call)
            least = max((seq for at, seq in visible if at < call.began), default=0)
            most = max((it.entry["seq"] for it in history if it.at <= call.ended), default=0)
            possible = [_expected(call, it) for it in moments if least <= it.seq <= most]
            details = f"{call} fits nothing from {least} to {most}: {possible}"
            require(told in possible, "answers that append nothing are serializable", _cut(details))


def _check_commit(call, commit, before):
    expected = _expected(call, before)
    require(_appends(call, expected), "commits are serializable", f"{commit}, not {expected}")
    if call.kind == "send":
        found = [(it["data"]["mark"], it["data"]["seen"]) for it in commit if it["type"] in _EVENTS]
        whole = [it for events, _ in expected for it in events]
        require(found == whole, "send_all is atomic", f"{commit} is not {whole}")
    # An erasure goes on after its commit, and may fail there.
    is_open = isinstance(call.error, OutcomeUnknown) or (
        call.kind == "erase" and not call.is_answered
    )
    is_true = is_open or (call.is_answered and _told(call) == expected)
    require(is_true, "a reported outcome is true", _cut(f"{call} made {commit}"))


def _cut(text):
    return text.replace("x" * 1000, "")


def _check_watches(history, calls):
    steps = {(it.entry["data"].get("seen"), it.entry["data"].get("mark")) for it in history}
    for call in calls:
        for step in pairwise(call.result if call.kind == "watch" and call.result else ()):
            require(step in steps or step[0] == step[1], "a wait misses no state", call)


def _check_runs(history, runs):
    opened = {it["id"] for row in history for it in row.entry.get("opened", ())}
    started, by_mark = set(), {it.mark: it for it in runs}
    for run in runs:
        require(run.id in opened, "only committed effects run", run)
        require(not run.rivals, "an effect has one valid holder", run)
        require(run.is_uncertain or run.id not in started, "uncertain is truthful", run)
        started.add(run.id)
    for row in history:
        if run := by_mark.get(row.entry["data"].get("mark")):
            require(run.claim.fence in row.sessions, "a fenced holder commits nothing", row)
