"""Words for every flow."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

from msgspec import to_builtins
from msgspec.structs import replace

from durafold import flows
from durafold.words.amounts import counted
from durafold.words.base import TELL, Awaited, Case, Named, Subject, Wait, Words, hold_up
from durafold.words.flows import BRIEF

_MOST_NAMED = 5


class FlowWords(Words):
    requests: ClassVar[frozenset[str]] = frozenset(["flow.Started", "flow.CancelRequested"])

    def summary(self, case: Case) -> str:
        it: flows.FlowState[Any] = case.state
        if it.phase == "new":
            return "has not been started"
        if it.done:
            return BRIEF.ending(it.phase, it.output, to_builtins(it.failure)) + hold_up(case)
        stage = f"is at the stage {it.stage!r}, and " if it.stage else ""
        return f"{stage}waits {BRIEF.waiting(it)}{hold_up(case)}"

    def hints(self, case: Case) -> Iterable[str]:
        it: flows.FlowState[Any] = case.state
        if it.cancel_requested and it.phase == "new":
            yield "A cancel was requested, and takes effect when it is started."
        elif it.cancel_requested and not it.done:
            yield "A cancel was requested. Steps under way, and compensation, are not cut short."
        if it.failure is not None and it.failure.uncertain:
            yield f"Though {it.failure.step} failed, it may have happened."
        if it.inbox:
            named = [BRIEF.message(to_builtins(one)) for one in it.inbox[:_MOST_NAMED]]
            rest = ", ..." * (len(it.inbox) > _MOST_NAMED)
            yield f"It has {counted(len(it.inbox), 'unread message')}: {', '.join(named)}{rest}."

    def waits(self, state: flows.FlowState[Any], owed: list[tuple[Named, Wait]]) -> list[Wait]:
        """A message or a child is awaited with no effect, so those are added."""
        effects = defaultdict[object, deque[Wait]](deque)
        for effect, wait in owed:
            effects[_mark_of_effect(effect)].append(wait)

        def each() -> Iterator[Wait]:
            for it in state.waits:
                text = f"#{it.number} at {it.line}: {BRIEF.wait(to_builtins(it))}"
                some = effects[_mark_of_wait(it)]
                wait = some.popleft() if some else Wait("", "", "", None, 0, None, None, False)
                other = (Awaited(it.name, it.key),) if it.key else ()
                text += " (which is to stop)" * it.stopping
                yield replace(wait, text=text, instances=other, line=it.line)
            yield from (wait for some in effects.values() for wait in some)

        return sorted(each(), key=lambda it: not (it.failures or it.parked))

    def event(self, event: Named) -> str:
        said = BRIEF.event(event.name, event.data)
        return super().event(event) if said is None else said

    def answer(self, event: Named, effect: Named) -> str | None:
        it = event.data
        if event.name == "flow.WaitEnded" and it["name"] and not it["result"]:
            if effect.name == TELL:
                return "#{number} {command} was delivered to {machine} {key}".format_map(
                    it | effect.data
                )
            return f"#{it['number']} {it['name']} did not come in time"
        if event.name == "flow.ChildTold" and effect.name == TELL:
            did = "started" if effect.data["command"] == "flow.Start" else "told to cancel"
            return f"#{it['number']} the child was {did}"
        return self.event(event)

    def effect(self, effect: Named) -> str:
        if effect.name == TELL and effect.data["command"] == "flow.EndChild":
            return "the report of its end to {machine} {key}".format_map(effect.data)
        return super().effect(effect)

    def actor(self, subject: Subject, effect: Named) -> str:
        who = self.title(subject)
        return who if effect.name == TELL else f"the step {effect.name} of {who}"


def _mark_of_effect(effect: Named) -> object:
    """Equal to that of the wait which it serves. The log does not hold the number of all."""
    it = effect.data
    if effect.name == TELL:
        return it["machine"], it["key"]
    return ("until", it["at"]) if effect.name == "Timer" and "at" in it else it.get("number")


def _mark_of_wait(wait: flows.Wait) -> object:
    if wait.key:
        return wait.name, wait.key
    return wait.number if wait.until is None else ("until", wait.until)
