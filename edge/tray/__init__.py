"""The tray station: a stepping carrier, the sensors above it, and the gate at its end."""
