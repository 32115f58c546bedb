"""An event-sourced state machine engine for things that live outside a program."""
