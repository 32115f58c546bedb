"""The step in which a handler kills its process, and each process that takes its effect over."""

from durafold.testing import mishaps, phrases
from durafold.testing.actor import POLL_SECONDS, Run
from durafold.testing.model import Broken
from durafold.testing.simulation import Simulation, pick

_MOST_DEATHS = 6
"""Five, and one more if the effect did not start at once after the first."""

_LONGEST_LULL = 12
"""Pauses in which it does not start. Its handler's other attempts may have every place."""


def possible(sim: Simulation) -> bool:
    sound = all(it.trap is None and not it.unlucky for it in sim.actors)
    return sound and not sim.obstructed and bool(sim.runs())


def crash_loop(sim: Simulation, which: int) -> None:
    _Loop(sim, pick(sim.runs(), which)).step()


class _Loop:
    def __init__(self, sim: Simulation, run: Run) -> None:
        self._sim = sim
        self._title = phrases.running(run.effect, run.attempt)
        self._name, self._key = (run.attempt.machine, run.attempt.key), run.attempt.idempotency_key
        self._failures = run.attempt.number - 1
        self._deaths = self._lull = 0
        self._others_are_clear = not sim.witness.deaths

    def step(self) -> None:
        sim = self._sim
        if self._others_are_clear and sim.witness.convicted - {self._key}:
            raise Broken(f"another effect was parked for the deaths that {self._title} caused")
        owed = sim.witness.owed(self._name, self._key)
        if owed is None or owed.parked or self._lull > _LONGEST_LULL:
            return
        if owed.failures != self._failures:
            return  # It has run into its timeout.
        run = next((it for it in sim.runs() if it.attempt.idempotency_key == self._key), None)
        if run is not None:
            if self._deaths == _MOST_DEATHS:
                raise Broken(f"{self._title} still runs after {_MOST_DEATHS} deaths")
            sim.tell(f"{self._title} kills {run.actor.name}")
            run.actor.kill()
            self._deaths, self._lull = self._deaths + 1, 0
        elif not any(actor.serves for actor in sim.engines()):
            mishaps.start_engine(sim, 0, 0, 0)
        else:
            self._lull += 1
            seconds = min(sim.turns(), default=0.0) if self._lull > 2 else 0.0
            if seconds:
                sim.tell(phrases.waited(round(seconds, 3)))
            sim.clock.jump(seconds + POLL_SECONDS)
        sim.afterwards.append(self.step)
