"""The lean path: the collector's fast loop, which gives TorchRL's batches without a tensordict for each step."""
