"""`watch`: restarts a process when its files change. The rule is in the process machine."""
