"""The switch: `install()` and its hooks, which let an unmodified TorchRL program run on `mps`."""
