"""The console's HTTP server, which runs in the gateway process."""
