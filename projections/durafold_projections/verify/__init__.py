"""`verify`: checks of the table, and what other code would make of a log."""
