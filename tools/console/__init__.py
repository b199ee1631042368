"""The web console. `web` runs in the gateway process, and `backend` in the sorter process."""
