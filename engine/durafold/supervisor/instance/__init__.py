"""An HTTP application with a SQLite database, which sleeps, wakes and moves."""
