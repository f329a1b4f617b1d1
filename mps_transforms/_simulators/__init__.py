"""Gymnasium's envs, vector envs and pools as TorchRL envs, and batches of simulators in several processes."""
