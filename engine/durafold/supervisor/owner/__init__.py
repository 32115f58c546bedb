"""The supervisor itself: which owner is in charge, its guardian, and going down."""
