"""Numbers, durations and untrusted text, for terminals and pipes."""
