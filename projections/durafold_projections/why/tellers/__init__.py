"""Words for the built-in machines, a module each."""
