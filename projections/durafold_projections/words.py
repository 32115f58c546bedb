"""Chooses the words for a machine, also for those that an application makes from a kit."""

from durafold.core.machine import AnyMachine
from durafold.kits.schedule.machine import Schedule
from durafold.kits.schedule.words import ScheduleWords
from durafold.supervisor import words as built_in
from durafold.words.base import Words


def words_for(machine: AnyMachine | None) -> Words:
    return ScheduleWords() if isinstance(machine, Schedule) else built_in.words_for(machine)
