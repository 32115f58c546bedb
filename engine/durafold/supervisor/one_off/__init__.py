"""`durafold run`: a command that is run as a process would be, on the caller's terminal."""
