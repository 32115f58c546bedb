"""A cgroup for each slot. It has no machine of its own: a group is a lease of `cleanup`."""
