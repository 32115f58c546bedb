"""A model of `commit_batch` and of ServerLedger: engines decide on copies, and the server checks.

An instance is a balance. Each step is one snapshot of READ COMMITTED, or one move of an engine.
`flaw` leaves out one part of the protocol.
"""

from typing import NamedTuple

from tests.model.server.search import MISHAP, put, require

KEYS = (0, 1)


class Send(NamedTuple):
    amounts: tuple[tuple[int, int], ...]
    """By key. It is refused if a balance would be negative."""
    id: str = ""


class Erase(NamedTuple):
    key: int


class Row(NamedTuple):
    seq: int = 0
    balance: int | None = None
    version: int = 0


class Receipt(NamedTuple):
    seq: int = 0
    is_erased: bool = False


class Table(NamedTuple):
    rows: tuple[Row, ...] = (Row(), Row())
    receipts: tuple[Receipt, ...] = (Receipt(), Receipt())
    """Of the one command id, for each key."""


class Commit(NamedTuple):
    batch: tuple[int, int, int]
    """An engine, its request and the number of voids before it."""
    table: Table


class Call(NamedTuple):
    batch: tuple[int, int, int]
    read: Table
    seen: int
    is_awaited: bool = True
    head: int | None = None
    """The end of the log, once the instances have been checked."""


class Engine(NamedTuple):
    request: int = 0
    phase: str = "idle"
    copy: Table = Table()
    seen: int = 0
    began: int = 0
    voids: int = 0


class State(NamedTuple):
    engines: tuple[Engine, ...]
    mishaps: int
    log: tuple[Commit, ...] = ()
    compacted: int = 0
    table: Table = Table()
    calls: frozenset[Call] = frozenset()
    voids: frozenset[tuple] = frozenset()
    """Batches, each with the end of the log that its engine had seen."""
    void_upto: int = -1
    """Stands for those that the log has grown past."""
    denied: frozenset[tuple] = frozenset()
    """The requests whose senders were told that nothing was appended."""


def keys_of(request):
    return [request.key] if isinstance(request, Erase) else [key for key, _ in request.amounts]


def decide(request, table):
    """The new balances, or an answer that appends nothing."""
    if isinstance(request, Erase):
        return "absent" if table.rows[request.key].balance is None else {request.key: None}
    if request.id and (
        found := [it for key in keys_of(request) if (it := table.receipts[key]).seq]
    ):
        return "erased" if any(it.is_erased for it in found) else "duplicate"
    after = {key: (table.rows[key].balance or 0) + amount for key, amount in request.amounts}
    return next((f"{key} is short" for key, it in after.items() if it < 0), after)


def written(table, request, balances, seq):
    rows, receipts = table
    for key, balance in balances.items():
        version = 0 if balance is None else rows[key].version + 1
        rows = put(rows, key, Row(seq, balance, version))
        if balance is None and receipts[key].seq:
            receipts = put(receipts, key, receipts[key]._replace(is_erased=True))
        elif balance is not None and request.id:
            receipts = put(receipts, key, Receipt(seq))
    return Table(rows, receipts)


class Commits:
    def __init__(self, *scripts, mishaps, flaw=None):
        self.scripts, self.flaw = scripts, flaw
        self.start = State((Engine(),) * len(scripts), mishaps)

    def is_settled(self, state):
        return all(it.request == len(s) for it, s in zip(state.engines, self.scripts, strict=True))

    def steps(self, state):
        for n, engine in enumerate(state.engines):
            if engine.request < len(self.scripts[n]):
                for label, after in self._engine(state, n):
                    yield f"{label} (engine {n})", after
        for call in state.calls:
            for label, after in self._server(state._replace(calls=state.calls - {call}), call):
                yield f"{label} {call.batch}", after
        if state.mishaps and state.compacted < len(state.log):
            rows = tuple(Row() if it.balance is None else it for it in state.table.rows)
            after = state._replace(compacted=len(state.log), table=state.table._replace(rows=rows))
            yield f"{MISHAP}compaction drops the rows of erased keys", _unlucky(after)

    def _engine(self, state, n):
        engine = state.engines[n]
        request, batch = self.scripts[n][engine.request], (n, engine.request, engine.voids)
        match engine.phase:
            case "idle":
                engine = engine._replace(began=len(state.log))
                yield f"propose {request}", _propose(state, batch, engine)
                if state.mishaps and engine.copy != Table():
                    yield f"{MISHAP}evict", _unlucky(_change(state, n, copy=Table()))
            case "waiting" if state.mishaps:
                [call] = [it for it in state.calls if it.batch == batch and it.is_awaited]
                has_events = isinstance(decide(request, call.read), dict)
                calls = state.calls - {call} | {call._replace(is_awaited=False)}
                after = _change(state, n, phase="settling" if has_events else "outdated")
                yield f"{MISHAP}lose the connection", _unlucky(after._replace(calls=calls))
            case "settling":
                yield from self._settle(state, batch, request)
            case "outdated":
                rows = _fetch(engine.copy.rows, state.table.rows, request)
                copy = engine.copy._replace(rows=rows)
                yield "read instances", _change(state, n, phase="unsure of ids", copy=copy)
            case "unsure of ids":
                receipts = _fetch(engine.copy.receipts, state.table.receipts, request)
                copy = engine.copy._replace(receipts=receipts)
                yield "read ids, propose", _propose(state, batch, engine._replace(copy=copy))

    def _settle(self, state, batch, request):
        n, engine = batch[0], state.engines[batch[0]]
        if state.mishaps:
            yield f"{MISHAP}give up: OutcomeUnknown", _unlucky(_finish(state, n))
        if self._is_locked(state) and self.flaw != "the void takes no lock":
            return
        if self.flaw != "no void":
            state = self._void(state, batch, engine.seen)
        after = max(engine.seen, state.compacted)
        if found := [
            seq for seq, it in enumerate(state.log, 1) if seq > after and it.batch == batch
        ]:
            yield "void, and find it committed", _adopt(state, n, request, found[0])
        elif state.compacted > engine.seen and self.flaw != "settling ignores compaction":
            yield "void, and find no evidence: OutcomeUnknown", _finish(state, n)
        else:
            require(all(it.batch != batch for it in state.log), "a reported outcome is true")
            yield "void, and retry", _change(state, n, phase="outdated", voids=engine.voids + 1)
            denied = state.denied | {batch[:2]}
            yield "void, and time out", _finish(state._replace(denied=denied), n)

    def _void(self, state, batch, seen):
        voids = state.voids | {(batch, seen)}
        passed = {it for it in voids if it[1] < len(state.log)}
        upto = max([state.void_upto, *(it[1] for it in passed)])
        upto = -1 if self.flaw == "old voids are forgotten" else upto
        return state._replace(voids=voids - passed, void_upto=upto)

    def _is_locked(self, state):
        return any(
            it.head is not None and isinstance(decide(self._request(it), it.read), dict)
            for it in state.calls
        )

    def _request(self, call):
        return self.scripts[call.batch[0]][call.batch[1]]

    def _server(self, state, call):
        request, n = self._request(call), call.batch[0]
        outcome = decide(request, call.read)
        has_events = isinstance(outcome, dict)
        if not call.is_awaited:
            yield "drop", state
        if call.head is None:
            if has_events and self._is_locked(state) and self.flaw != "no lock":
                return
            is_void = (call.batch, call.seen) in state.voids or call.seen <= state.void_upto
            if self._stale(state, call, request, has_events) or is_void:
                yield "conflict", _answer(state, call, "outdated")
            else:
                checked = call._replace(head=len(state.log))
                yield "check the instances of", state._replace(calls=state.calls | {checked})
        elif self._has_stale_ids(state, call, request):
            yield "conflict on the id", _answer(state, call, "outdated")
        elif has_events:
            yield "append", self._append(state, call, request, outcome)
        elif call.is_awaited:
            tables = [Table(), *(it.table for it in state.log)][state.engines[n].began :]
            require(outcome in [decide(request, it) for it in tables], "refusals are serializable")
            yield f"answer {outcome!r} to", _finish(state, n, seen=call.head)

    def _stale(self, state, call, request, has_events):
        keys, mine, true = keys_of(request), call.read.rows, state.table.rows
        if self.flaw == "absent keys are not checked":
            keys = [it for it in keys if mine[it].seq]
        if self.flaw == "refusals are not checked" and not has_events:
            keys = []
        if self.flaw == "versions are compared":
            return [it for it in keys if mine[it].version != true[it].version]
        stale = [it for it in keys if mine[it].seq != true[it].seq]
        return stale if self.flaw != "each key commits alone" or stale == keys else []

    def _has_stale_ids(self, state, call, request):
        is_asked = isinstance(request, Send) and request.id and self.flaw != "ids are not checked"
        mine, true = call.read.receipts, state.table.receipts
        return is_asked and any(mine[it].seq != true[it].seq for it in keys_of(request))

    def _append(self, state, call, request, balances):
        if self.flaw == "each key commits alone":
            mine, true = call.read.rows, state.table.rows
            balances = {key: it for key, it in balances.items() if mine[key] == true[key]}
        serial = decide(request, state.log[-1].table if state.log else Table())
        require(call.head == len(state.log), "seq has no gaps and one order")
        require(call.batch[:2] not in state.denied, "a reported outcome is true")
        require(all(it.batch[:2] != call.batch[:2] for it in state.log), "a call commits once")
        require(serial not in ("duplicate", "erased"), "a command id commits once")
        require(list(balances) == keys_of(request), "send_all is atomic")
        require(serial == balances, "commits are serializable")
        table = written(state.table, request, balances, call.head + 1)
        state = state._replace(table=table, log=(*state.log, Commit(call.batch, table)))
        return _adopt(state, call.batch[0], request, len(state.log)) if call.is_awaited else state


def _unlucky(state):
    return state._replace(mishaps=state.mishaps - 1)


def _change(state, n, **fields):
    return state._replace(engines=put(state.engines, n, state.engines[n]._replace(**fields)))


def _fetch(mine, true, request):
    return tuple((true if key in keys_of(request) else mine)[key] for key in KEYS)


def _propose(state, batch, engine):
    engines = put(state.engines, batch[0], engine._replace(phase="waiting"))
    return state._replace(
        engines=engines, calls=state.calls | {Call(batch, engine.copy, engine.seen)}
    )


def _answer(state, call, phase):
    return (
        _change(state, call.batch[0], phase=phase, seen=len(state.log))
        if call.is_awaited
        else state
    )


def _adopt(state, n, request, seq):
    rows = _fetch(state.engines[n].copy.rows, state.log[seq - 1].table.rows, request)
    return _finish(_change(state, n, copy=Table(rows)), n, seq)


def _finish(state, n, seen=0):
    """Instances stay in memory, and ids don't."""
    engine = state.engines[n]
    after = Engine(engine.request + 1, copy=Table(engine.copy.rows), seen=max(seen, engine.seen))
    return state._replace(engines=put(state.engines, n, after))
