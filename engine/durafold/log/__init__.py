"""The durable log: the store contract and the file store. No trio."""
