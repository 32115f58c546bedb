"""What callers hold: the trio, asyncio and blocking engines."""
