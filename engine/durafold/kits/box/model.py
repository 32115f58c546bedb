"""The rules for boxes. An instance is an owner: any name that a caller chooses.

    absent -> creating -> naming -> resolved -> deleting -> absent

Invariants:

- An owner has one box, or one create that may have made one, and never both or two.
- A key is on disk before it is sent, and is only ever sent with its own body, under its own
  account. It is sent again only within the provider's window.
- A key is let go of only when its box is known, when the only attempt that was ever made with it
  is refused, or when an operator says so.
- While a key is kept an effect is pending, if only a parked one, unless it takes an operator.
- A box is let go of only when its own account says by id that it is gone, or an operator says so.
- Nothing is deleted unasked but a box that the failing call created, and that no other came near.
- Every request ends: it pauses a bounded number of times, and supplies one box a caller at most.
- An owner is erased only while it has no box, no create and no request that goes on.

Before a create, the account's own boxes are searched for the owner's name, and one that a look-up
by id confirms is taken. Absence from a list never proves that a box is gone.

A create is uncertain once any attempt with its key may have reached the provider. If it meets:

- No answer, a 5xx or `idempotency_in_progress`: the same key and bytes are sent again, also by the
  next process after a crash. After the last attempt the effect is parked.
- A refusal while not uncertain: the key is discarded. If a trial account refused the TTL, a new key
  is sent with a TTL of 7200 s.
- A 401, 402, 403 or 429 while uncertain: the key is kept, and an effect is parked until the next
  `ensure` or `durafold retry`.
- Another 4xx while uncertain: the key is kept, and only `ensure` sends it again. That includes a
  refused TTL, since the earlier attempt may have met another plan.
- `Retry-After`: it is waited out up to 3 times, for 60 s each, as on any step of `ensure` or
  `stop`. A longer wait fails the call, and nothing is sent until it is over. An uncertain create
  waits for any length of time, with or without a caller.
"""

import math

from durafold import Context, Machine, Refused, Timer, replace
from durafold.kits.box import vocabulary as v
from durafold.kits.box.vocabulary import Box, BoxCommand, BoxEffect, BoxEvent, BoxRequest, Problem
from durafold.kits.lifetimes import RETAIN

MOST_PAUSES = 3
LONGEST_PAUSE = 60.0
"""A longer Retry-After fails the request, and refuses the next ones until it is this near."""

WAY_OUT = "`durafold box resolve` can adopt the box, if there is one, or abandon the attempt"
KEY_EXPIRED = Problem(
    "key_expired",
    "a create may have made a box, but its key is older than the provider remembers (or the clock "
    f"was set back), so to send it again could make a second. Nothing was sent. {WAY_OUT}",
)
BEYOND_RETRY = (KEY_EXPIRED.code, "provider_refused")
"""Refusals of the key or the body itself, which to send again can't help."""
NO_FALLBACK = "The next call falls back to what is allowed only after `resolve --abandon`"
OTHER_ACCOUNT = Problem(
    "other_account",
    "the box was recorded under another API key, and this one can't see it, which proves nothing. "
    "Use that key, or drop the record with `durafold box forget` or `resolve --abandon`",
)


def decide(state: Box, command: BoxCommand, ctx: Context) -> list[BoxEvent]:
    request = state.request
    match command:
        case v.RequireWithout(box_id) if box_id == state.box_id:
            raise Refused("box_taken", f"{box_id} is the box of {ctx.key!r}")
        case v.NoteDeleted(box_id, account) if (box_id, account) == (state.box_id, state.account):
            return [*_supersede(state, "a deletion"), v.BoxDeleted(box_id)]
        case v.Proceed() if request and request.status == "paused":
            return [v.PauseEnded()]
        case v.Replay() if request and (problem := _refusal(state)):
            opened = v.RequestOpened("ready", request.account, "", None)
            until = request.not_before or 0.0
            return [opened, v.RequestPaused(problem, until)] if until > ctx.now else [opened]
    if isinstance(command, v.CallerCommand):
        return _decide_call(state, command, ctx)
    if isinstance(command, v.Note) and request and request.status == "open":
        return _decide_note(state, request, command, ctx)
    return []  # A repeat, or a late note: its request has been paused, met or superseded.


def _decide_call(state: Box, command: v.CallerCommand, ctx: Context) -> list[BoxEvent]:
    request, owner = state.request, ctx.key
    match command:
        case v.Ensure(call, account, order):
            if order is None or state.phase == "deleting":
                _require_box(state, owner)
            if state.create and state.create.account != account:
                raise Refused(
                    "other_account",
                    f"a create for {owner!r} may have made a box under another API key, and to "
                    f"send it with this one could make a second. Use that key; or {WAY_OUT}",
                )
            # A create that is not yet uncertain may be on its first attempt, which needs no window.
            if state.create and state.uncertain and not state.create.replayable(ctx.now):
                raise Refused(KEY_EXPIRED.code, f"for {owner!r}, {KEY_EXPIRED.message}")
            return _open(state, v.RequestOpened("ready", account, call, order), ctx)
        case v.Stop(account):
            _require_box(state, owner)
            return _open(state, v.RequestOpened("stopped", account, "", None), ctx)
        case v.HandOver(box_id):
            _require_box(state, owner)
            _require_same(state, box_id, owner)
            return [v.BoxGiven(box_id)] if state.creator else []
        case v.GiveUp(call) if call and request and request.live and request.call == call:
            if state.phase in ("absent", "resolved"):
                problem = request.problem or Problem("given_up", "its caller stopped waiting")
                return [v.RequestFailed(problem, request.not_before)]
        case v.RollBack(box_id, account, call):
            if not (call and call == state.creator and box_id and box_id == state.box_id):
                raise Refused("not_creator", f"{box_id} is not this call's alone, so it is kept")
            begun = v.DeletionBegun(box_id, account, "rollback")
            return [*_supersede(state, "a rollback"), begun]
        case v.Delete(box_id, account):
            if state.phase == "creating":
                _require_box(state, owner)
            _require_same(state, box_id, owner)
            if box_id and (state.phase, state.account) != ("deleting", account):
                return [*_supersede(state, "a deletion"), v.DeletionBegun(box_id, account, "asked")]
            return _supersede(state, "a deletion")
        case v.Adopt(box_id, account):
            if state.phase == "deleting":
                _require_box(state, owner)
            if (state.phase, state.box_id, state.account) == ("resolved", box_id, account):
                return [v.BoxGiven(box_id)] if state.creator else []
            earlier = "" if state.box_id == box_id else state.box_id
            return [*_supersede(state, "an adoption"), v.BoxAdopted(box_id, account, earlier)]
        case v.Abandon() if state.phase in ("creating", "naming", "deleting"):
            return [*_supersede(state, "an operator"), v.RecordDropped(state.box_id, "abandoned")]
        case v.Forget() if state.phase == "absent":
            return _supersede(state, "an operator")
        case v.Forget():
            _require_box(state, owner)
            return [*_supersede(state, "an operator"), v.RecordDropped(state.box_id, "forgotten")]
    return []


def _require_box(state: Box, owner: str) -> None:
    if state.phase == "absent":
        raise Refused("no_box", f"{owner!r} has no box: `durafold box ensure` makes one")
    if state.phase == "deleting":
        raise Refused(
            "deletion_pending",
            f"{state.box_id}, the box of {owner!r}, is being deleted: finish that with "
            "`durafold box delete`, or give it up with `durafold box resolve --abandon`",
        )
    if state.phase != "resolved":
        raise Refused(
            "create_unresolved",
            f"{owner!r} has an unresolved create: `durafold box ensure` finishes it, and {WAY_OUT}",
        )


def _refusal(state: Box) -> Problem | None:
    """Why an uncertain create is not being sent, if a retry could help."""
    request = state.request
    if state.create is None or request is None or request.live or request.problem is None:
        return None
    return None if request.problem.code in BEYOND_RETRY else request.problem


def _require_same(state: Box, box_id: str, owner: str) -> None:
    if box_id != state.box_id:
        raise Refused("superseded", f"another call has just changed the box of {owner!r}")


def _supersede(state: Box, by: str) -> list[BoxEvent]:
    if state.request is None or not state.request.live:
        return []
    return [v.RequestFailed(Problem("superseded", f"the request was superseded by {by}"), None)]


def _open(state: Box, opened: v.RequestOpened, ctx: Context) -> list[BoxEvent]:
    last = state.request
    if last is None or (last.goal, last.account) != (opened.goal, opened.account):
        return [*_supersede(state, "another request"), opened]
    if last.live:
        order = None if last.order else opened.order
        news = order or last.call or last.supplied or state.creator
        return [v.RequestJoined(order)] if news else []
    if last.problem is None or last.not_before is None or last.not_before <= ctx.now:
        return [opened]
    if (wait := last.not_before - ctx.now) > LONGEST_PAUSE:
        raise Refused(last.problem.code, with_wait(last.problem.message, wait))
    return [opened, v.RequestPaused(last.problem, last.not_before)]


def with_wait(message: str, seconds: float) -> str:
    return f"{message.rstrip('.')}. The provider asks for a wait of {math.ceil(seconds):,} s"


def _decide_note(state: Box, request: BoxRequest, note: v.Note, ctx: Context) -> list[BoxEvent]:
    match note:
        case v.NoteSearched(box_id) if state.phase == "absent" and request.order:
            if box_id:
                return [v.BoxFound(box_id, request.account)]
            return [_begin(request, request.order, request.order.body, ctx)]
        case v.NoteCreated(box_id, taken) if state.phase == "creating":
            if taken:
                problem = Problem("box_taken", f"the key made {box_id}, now another owner's")
                return [v.CreateDiscarded(problem), *_unless_supplied(request, problem)]
            return [v.BoxRemembered(box_id)]
        case v.NoteRenamed() if state.phase == "naming":
            return [v.BoxResolved(state.box_id)]
        case v.NoteSeen("gone", detail) if state.box_id:
            if request.account != state.account:
                return [v.RequestFailed(OTHER_ACCOUNT, None)]
            problem = Problem("box_gone", f"{state.box_id} is gone{detail and ': ' + detail}")
            return [v.BoxLost(state.box_id, detail), *_unless_supplied(request, problem)]
        case v.NoteSeen() if state.phase == "resolved":
            moved = [v.AccountChanged(request.account)] if request.account != state.account else []
            return [*moved, *_seen(state.box_id, request, note)]
        case v.NoteSetback():
            return _setback(state, request, note, ctx)
    return []


def _begin(request: BoxRequest, order: v.Order, body: str, ctx: Context) -> v.CreateBegun:
    expires_at = ctx.now + order.key_seconds
    return v.CreateBegun(ctx.new_id(), body, request.account, order.name, ctx.now, expires_at)


def _unless_supplied(request: BoxRequest, problem: Problem) -> list[BoxEvent]:
    """A request that stays open goes on to get another box."""
    return [v.RequestFailed(problem, None)] if request.supplied or not request.order else []


def _seen(box_id: str, request: BoxRequest, note: v.NoteSeen) -> list[BoxEvent]:
    match note.phase, request.goal:
        case "ready", "ready":
            return [v.BoxReady(box_id)]
        case "stopped", "stopped":
            return [v.BoxStopped(box_id)]
        case "stopped", "ready" if not request.resuming:
            return [v.ResumeBegun(box_id)]
        case "failed", _:
            message = f"{box_id} has failed{note.detail and ': ' + note.detail}"
            return [v.RequestFailed(Problem("box_failed", message), None)]
    return []


def _setback(state: Box, request: BoxRequest, note: v.NoteSetback, ctx: Context) -> list[BoxEvent]:
    events: list[BoxEvent] = []
    # Limits and billing may be checked before the key is looked up, so a refusal speaks only for
    # the one attempt that it answers.
    unsettled = state.create is not None and (note.uncertain or state.uncertain)
    if state.create and not unsettled:
        events.append(v.CreateDiscarded(note.problem))
        if (
            note.instead
            and request.order
            and state.create.body == request.order.body != note.instead
        ):
            return [*events, _begin(request, request.order, note.instead, ctx)]
    if unsettled and note.instead:
        message = f"{note.problem.message.rstrip('.')}. {NO_FALLBACK}"
        return [v.RequestFailed(Problem(note.problem.code, message), None)]
    if note.retry_after <= 0:
        return [*events, v.RequestFailed(note.problem, None)]
    until = ctx.now + note.retry_after
    # A box that may exist is worth any wait: its id can be learned only while its key lasts.
    if request.pauses >= MOST_PAUSES or (note.retry_after > LONGEST_PAUSE and not unsettled):
        return [*events, v.RequestFailed(note.problem, until)]
    return [*events, v.RequestPaused(note.problem, until)]


def evolve(state: Box, event: BoxEvent) -> Box:
    request = _evolve_request(state.request, event)
    state = replace(state, request=request)
    match event:
        case v.RequestOpened() | v.RequestJoined() | v.BoxGiven():
            return replace(state, creator="")
        case v.RequestPaused() | v.RequestFailed():
            return replace(state, uncertain=state.create is not None)
        case v.CreateBegun(key, body, account, name, begun_at, expires_at):
            create = v.Create(key, body, account, begun_at, expires_at)
            creator = request.call if request else ""
            return Box("creating", "", name, account, create, creator=creator, request=request)
        case v.BoxRemembered(box_id):
            return replace(state, phase="naming", box_id=box_id, create=None, uncertain=False)
        case v.BoxResolved():
            return replace(state, phase="resolved", name="")
        case v.BoxFound(box_id, account) | v.BoxAdopted(box_id, account):
            return Box("resolved", box_id, account=account, request=request)
        case v.AccountChanged(account):
            return replace(state, account=account)
        case v.DeletionBegun(box_id, account):
            return Box("deleting", box_id, account=account, request=request)
        case v.CreateDiscarded() | v.BoxLost() | v.BoxDeleted() | v.RecordDropped():
            return Box(request=request)
    return state


def _evolve_request(request: BoxRequest | None, event: BoxEvent) -> BoxRequest | None:
    if isinstance(event, v.RequestOpened):
        return BoxRequest(event.goal, event.account, event.order, event.call)
    if request is None:
        return None
    match event:
        case v.RequestJoined(order):
            return replace(request, order=request.order or order, call="", supplied=False)
        case v.RequestPaused(problem, until):
            paused = replace(request, status="paused", pauses=request.pauses + 1)
            return replace(paused, problem=problem, not_before=until)
        case v.PauseEnded():
            return replace(request, status="open", problem=None, not_before=None)
        case v.RequestFailed(problem, not_before):
            return BoxRequest(
                request.goal, request.account, None, "", "failed", problem, not_before
            )
        case v.BoxReady() | v.BoxStopped():
            return BoxRequest(request.goal, request.account, status="met")
        case v.CreateBegun() | v.BoxFound():
            return replace(request, supplied=True, resuming=False)
        case v.ResumeBegun():
            return replace(request, resuming=True)
        case v.BoxAdopted():
            return None
    return request


def pending(state: Box) -> list[BoxEffect | Timer]:
    request = state.request
    if problem := _refusal(state):
        return [v.AwaitRetry(state.account, problem.message)]
    if request is None or not request.live:
        return []
    if request.not_before is not None:
        return [Timer(request.not_before, v.Proceed())]
    account, box_id = request.account, state.box_id
    if state.create:
        return [v.SendCreate(state.create.account, state.create)]
    if state.phase == "naming":
        return [v.Rename(account, box_id, state.name)]
    if state.phase != "resolved":
        # The process that runs this commits the create, so it knows its first attempt as the first.
        return [v.Search(account, request.order.name)] if request.order else []
    if request.goal == "stopped":
        return [v.SendStop(account, box_id)]
    return [v.Resume(account, box_id) if request.resuming else v.Inspect(account, box_id)]


def has_nothing(state: Box) -> bool:
    return state.phase == "absent" and not (state.request and state.request.live)


def an_owner_has_a_create_or_a_box_but_not_both(state: Box) -> bool:
    has = (state.create is not None, bool(state.box_id))
    return has == {"absent": (False, False), "creating": (True, False)}.get(
        state.phase, (False, True)
    )


def a_create_is_pursued_only_under_its_own_account(state: Box) -> bool:
    create, request = state.create, state.request
    return not (create and request and request.live) or create.account == request.account


def a_create_that_is_not_being_sent_is_uncertain(state: Box) -> bool:
    sending = any(isinstance(effect, v.SendCreate) for effect in pending(state))
    return state.create is None or sending or state.uncertain


def a_live_request_has_a_next_step(state: Box) -> bool:
    live = state.request is not None and state.request.live
    return not live or (bool(pending(state)) and state.phase != "deleting")


box = Machine(
    "box",
    Box,
    decide,
    evolve,
    pending,
    invariants=[
        an_owner_has_a_create_or_a_box_but_not_both,
        a_create_is_pursued_only_under_its_own_account,
        a_create_that_is_not_being_sent_is_uncertain,
        a_live_request_has_a_next_step,
    ],
    final=has_nothing,
    retain=RETAIN,
)
