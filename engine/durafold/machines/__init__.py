"""The built-in machines, a folder each: model.py is pure, effects.py holds the handlers."""
