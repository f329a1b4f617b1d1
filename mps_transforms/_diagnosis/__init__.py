"""Finding out why: `diagnose` and `watch_transfers`."""
