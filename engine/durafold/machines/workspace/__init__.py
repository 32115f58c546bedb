"""The files that jobs read and write, and their versions."""
