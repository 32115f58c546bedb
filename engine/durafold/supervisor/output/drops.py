"""Moved to segments.py."""

from durafold.supervisor.output import segments

Note, under_way = segments.DropNote, segments.dropping
