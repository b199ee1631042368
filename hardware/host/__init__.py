"""Services of the host computer: scheduling, telemetry, latency measurement and prefetching."""
