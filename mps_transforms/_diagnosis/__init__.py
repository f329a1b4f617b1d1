"""Tools that explain why a setup fails or is slow on `mps`: `diagnose`, `watch_transfers` and notes on errors."""
