"""The page of `replay --html`."""
