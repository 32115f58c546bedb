"""A trail as lines of text: the request, the last failure and the last few moments."""

from collections.abc import Callable, Iterator

from durafold.core import notices
from durafold.words.amounts import counted, span
from durafold.words.base import TELL, Named, Words
from durafold_projections.why.causes import Moment, Trail
from durafold_projections.why.explanation import Line


def told_moments(trail: Trail, everything: bool) -> list[Moment]:
    root = trail.turn.root if trail.turn and not everything else None
    some = [root, trail.last_trouble, *trail.recent]
    first = 0 if root is None or trail.requests else root.seq  # A cancel comes with its past.
    by_seq = {it.seq: it for it in some if it and it.seq >= first}
    return [by_seq[seq] for seq in sorted(by_seq)]


def lines(moments: list[Moment], words: Words, sender: Callable[[Moment], str]) -> Iterator[Line]:
    """`sender` says who sent a command that was not the result of one of the instance's effects."""
    told = None
    for moment in moments:
        if told is not None and (events := moment.earlier[0] - told[0]) > 0:
            troubles = moment.earlier[1] - told[1]
            failures = f", with {counted(troubles, 'failure')}" if troubles else ""
            yield Line(None, None, (), f"{counted(events, 'more event')}{failures}")
        told = (moment.earlier[0] + moment.count, moment.earlier[1] + moment.troubles)
        types = tuple(event.name for event in moment.events)
        text = _text(moment, words, "" if moment.effect else sender(moment))
        yield Line(moment.seq, moment.at, types, text, bool(moment.troubles))


def _text(moment: Moment, words: Words, sender: str) -> str:
    phrases = [
        _notice(it, moment) if it.name.startswith(notices.PREFIX) else words.event(it)
        for it in moment.events
    ]
    if not moment.repeats and moment.count > len(phrases):
        phrases.append(counted(moment.count - len(phrases), "more event"))
    if moment.revision:
        phrases.append(f"revision {moment.revision} has charge of it")
    for names, fate in ((moment.withdrawn, "withdrawn"), (moment.opened, "made pending")):
        if names:
            phrases.append(f"{fate}: {', '.join(dict.fromkeys(names))}")
    is_answer = not moment.events[-1].name.startswith(notices.PREFIX)
    if moment.effect and is_answer and (said := words.answer(moment.events[0], moment.effect)):
        phrases[0] = said
    elif moment.effect and is_answer and moment.effect.name == TELL:
        sender = "after its Tell of {command} to {machine} {key}".format_map(moment.effect.data)
    elif moment.effect and is_answer and not words.events:
        sender = (
            "its timer fired" if moment.effect.name == "Timer" else f"from {moment.effect.name}"
        )
    return (f"{sender}: " if sender else "") + "; ".join(filter(None, phrases))


def _notice(notice: Named, moment: Moment) -> str:
    it = notice.data
    match notice.name.removeprefix(notices.PREFIX):
        case "EffectFailed":
            last, delay = it["attempt"], span(max(it["retry_at"] - moment.at, 0))
            which = (
                f"attempts {last - moment.repeats} to {last}"
                if moment.repeats
                else f"attempt {last}"
            )
            return f"{which} at {it['effect']} failed ({it['error']}); the next was due in {delay}"
        case "EffectParked" if it["error"].startswith(notices.DEATHS):
            return f"{it['effect']} was parked: {it['error']}"
        case "EffectParked":
            return (
                f"attempt {it['attempt']} at {it['effect']} failed ({it['error']}); it was parked"
            )
        case "EffectResumed":
            return f"{it['effect']} was to be tried again at once"
        case "InstanceStranded":
            return f"it was stranded for revision {it['revision']}: {it['problem']}"
        case "InstanceFreed":
            return "it was freed"
        case "EffectSettled" if it.get("same_as"):
            return f"{it['effect']} was said to be the {it['same_as']['effect']} that is wanted"
        case "EffectSettled":
            return f"{it['effect']} was said to be other work than what is wanted"
        case "EffectsChanged" if moment.revision or moment.opened:
            return ""  # The rest of the line says it.
    return "its effects changed"
