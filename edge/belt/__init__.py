"""The belt station: the running machine, its assembly, and its accounting and alarms."""
