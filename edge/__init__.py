"""The running machine: settings, belt and tray stations, supervision, records and network servers."""
