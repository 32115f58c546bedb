"""The table of instances: derived from the log, so that memory need hold only those in use."""
