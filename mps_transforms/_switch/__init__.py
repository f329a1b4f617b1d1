"""The switch: hooks that send a stock TorchRL program's requests for `mps` to the rest of the package."""
