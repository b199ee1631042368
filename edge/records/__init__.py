"""The SQLite records of lots, events and persistent state."""
