"""A model of one effect's row, of `trade_effects`, `end_sessions` and ServerClaims.

Engine 0 opens the effect. Each engine has one call under way at a time, and any number that it has
given up on. A commit is one step here, since commits.py shows that it is atomic. Leases are taken
to lapse in their holder before they do on the server. `flaw` leaves out one part of the protocol.
"""

from typing import NamedTuple

from tests.model.server.search import MISHAP, put, require


class Row(NamedTuple):
    holder: int = 0
    is_due: bool = True
    tried: bool = False


class Engine(NamedTuple):
    session: int
    is_valid: bool = True
    holds: bool = False
    has_run: bool = False
    is_fresh: bool = False
    """It has opened the effect, and has not started it."""
    knows_it_is_owed: bool = False
    is_running: bool = False
    returning: bool | None = None
    """Whether it has run, while it is to be given back."""
    is_in_doubt: bool = False
    """A trade of this session's may be on its way."""


class Call(NamedTuple):
    engine: int
    session: int
    kind: str
    """"trade", or what it makes of the effect."""
    is_awaited: bool = True
    holds: bool = False
    returning: bool | None = None
    is_overtaken: bool = False
    """By a trade with a higher number."""
    has_begun: bool = False
    """It has found its session."""
    age: int = 0


class State(NamedTuple):
    engines: tuple[Engine, ...]
    sessions: frozenset[int]
    mishaps: int
    effect: str = "unopened"
    row: Row | None = None
    was_started: bool = False
    calls: frozenset[Call] = frozenset()


class Claims:
    def __init__(self, engines, mishaps, flaw=None):
        ids, self.flaw = range(1, engines + 1), flaw
        self.start = State(tuple(map(Engine, ids)), frozenset(ids), mishaps)

    def is_settled(self, state):
        return state.effect == "done" and state.row is None

    def steps(self, state):
        holders = [it for it in state.engines if it.is_valid and it.is_running]
        require(len(holders) <= 1, "an effect has one valid holder")
        for n, engine in enumerate(state.engines):
            for label, after in self._engine(state, n, engine):
                yield f"{label} (engine {n})", after
        for call in state.calls:
            rest = state._replace(calls=state.calls - {call})
            late = "" if call.is_awaited else ", late"
            for label, after in self._server(rest, call):
                yield f"{label} (engine {call.engine}{late})", after
        for session in state.sessions - {it.session for it in state.engines if it.is_valid}:
            is_shared = any(it.session == session and it.has_begun for it in state.calls)
            if not is_shared or self.flaw == "a trade does not lock its session":
                yield f"end session {session}", self._end(state, session)
        if state.effect == "parked":
            row = state.row or Row(tried=self.flaw != "a resumed effect is new")
            yield "retry", state._replace(effect="owed", row=row._replace(is_due=True))

    def _end(self, state, session):
        row, sessions = state.row, state.sessions - {session}
        if row and row.holder == session and self.flaw != "no takeover":
            row = row._replace(holder=0) if row.is_due else None
        return state._replace(sessions=sessions, row=row)

    def _engine(self, state, n, it):
        if it.is_valid and state.mishaps:
            yield f"{MISHAP}lapse", _unlucky(_change(state, n, is_valid=False))
        if it.holds and it.is_valid and it.knows_it_is_owed and not it.is_running:
            require(not (it.is_fresh and state.was_started), "uncertain is truthful")
            after = _change(state, n, is_running=True, has_run=True, is_fresh=False)
            yield "start the handler", after._replace(was_started=True)
        if any(call.engine == n and call.is_awaited for call in state.calls):
            return
        if not it.is_valid:
            session = it.session + len(state.engines)
            engines = put(state.engines, n, Engine(session, is_fresh=it.is_fresh))
            yield (
                "begin a session",
                state._replace(engines=engines, sessions=state.sessions | {session}),
            )
            return
        if it.knows_it_is_owed != (is_owed := state.effect == "owed"):
            yield "read", _change(state, n, knows_it_is_owed=is_owed, is_running=False)
        if it.is_running:
            yield "send the result", _send(state, Call(n, it.session, "done"))
            if state.mishaps:
                yield (
                    f"{MISHAP}fail, and park",
                    _unlucky(_send(state, Call(n, it.session, "parked"))),
                )
            return
        if it.holds:
            yield "give it back", _change(state, n, holds=False, returning=it.has_run)
        if state.effect == "unopened" and n == 0:
            yield "open it", state._replace(effect="owed", row=Row(), engines=_fresh(state))
            if not it.is_in_doubt or self.flaw == "a commit takes while a trade is lost":
                taken = _change(state, n, holds=True, is_fresh=True, knows_it_is_owed=True)
                yield (
                    "open and take it",
                    taken._replace(effect="owed", row=Row(it.session, tried=True)),
                )
        age = 1 + max((call.age for call in state.calls if call.engine == n), default=0)
        call = Call(n, it.session, "trade", holds=it.holds, returning=it.returning, age=age)
        yield "ask for a trade", _send(state, call)

    def _server(self, state, call):
        n = call.engine
        if call.is_awaited and state.mishaps:
            lost = _change(state, n, is_in_doubt=True) if call.kind == "trade" else state
            yield f"{MISHAP}give up", _unlucky(_send(lost, call._replace(is_awaited=False)))
        elif not call.is_awaited:
            yield "drop", state
        if call.has_begun:
            yield "trade", self._trade(state, call)
        elif call.kind != "trade":
            yield f"commit {call.kind}", self._commit(state, call)
        elif call.session not in state.sessions or call.is_overtaken:
            yield "refuse the trade", state
        elif not any(it.session == call.session and it.has_begun for it in state.calls):
            yield "begin the trade", _send(state, call._replace(has_begun=True))

    def _commit(self, state, call):
        is_fenced = call.session not in state.sessions
        if call.is_awaited:
            state = _change(state, call.engine, is_running=False, knows_it_is_owed=False)
        if state.effect != "owed" or (is_fenced and self.flaw != "no fence"):
            return state
        require(not is_fenced, "a fenced holder commits nothing")
        stays = call.kind == "parked" and self.flaw != "parking frees the row" and state.row.holder
        row = state.row._replace(is_due=False) if stays else None
        return state._replace(effect=call.kind, row=row)

    def _trade(self, state, call):
        n, row, is_taken = call.engine, state.row, False
        if row and row.holder == call.session:
            if call.returning is not None:
                tried = call.returning and self.flaw != "a return forgets the attempt"
                row = Row(tried=tried) if row.is_due else None
            elif not call.holds and self.flaw != "lost claims are not let go":
                row = row._replace(holder=0) if row.is_due else None
        elif row and not row.holder:
            is_taken, was_tried, row = True, row.tried, Row(call.session, tried=True)
        if self.flaw != "trades have no numbers":
            calls = frozenset(
                it._replace(is_overtaken=True) if it.engine == n and it.age < call.age else it
                for it in state.calls
            )
            state = state._replace(calls=calls)
        state = state._replace(row=row)
        if not call.is_awaited:
            return state
        state = _change(state, n, returning=None, is_in_doubt=False)
        if not is_taken:
            return state
        is_fresh = state.engines[n].is_fresh and not was_tried
        return _change(
            state, n, holds=True, has_run=was_tried, is_fresh=is_fresh, knows_it_is_owed=False
        )


def _unlucky(state):
    return state._replace(mishaps=state.mishaps - 1)


def _change(state, n, **fields):
    return state._replace(engines=put(state.engines, n, state.engines[n]._replace(**fields)))


def _fresh(state):
    return _change(state, 0, is_fresh=True).engines


def _send(state, call):
    return state._replace(calls=state.calls | {call})
