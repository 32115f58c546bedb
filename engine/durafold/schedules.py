"""Cron times in a time zone, and a machine that sends a command at each of them."""

from durafold.kits.schedule.cron import Cron
from durafold.kits.schedule.declaration import Declare
from durafold.kits.schedule.machine import Schedule, Slot
from durafold.kits.schedule.model import Remove, Timetable

__all__ = ["Cron", "Declare", "Remove", "Schedule", "Slot", "Timetable"]
