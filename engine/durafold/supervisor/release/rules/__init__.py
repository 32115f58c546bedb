"""Pure rules for what a release asks of its processes."""
