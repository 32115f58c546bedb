"""The causal chain behind an instance's state, and the words for it."""
