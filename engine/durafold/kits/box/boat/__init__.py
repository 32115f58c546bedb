"""Cloud sandboxes: the provider protocol, its Boat client, and a simulator of Boat."""
