"""Chooses the words for a machine, also for a flow and for what an application makes from a kit."""

from durafold.core.machine import AnyMachine
from durafold.flows import FlowState
from durafold.kits.schedule.machine import Schedule
from durafold.kits.schedule.words import ScheduleWords
from durafold.supervisor import words as built_in
from durafold.words.base import Words
from durafold_projections.why.flows import FlowWords


def words_for(machine: AnyMachine | None) -> Words:
    if machine is not None and issubclass(machine.state, FlowState):
        return FlowWords()
    return ScheduleWords() if isinstance(machine, Schedule) else built_in.words_for(machine)
