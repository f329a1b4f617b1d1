"""`mps_ready`, and the `ReadyEnv` that it returns: a TorchRL env that delivers float32 data on the GPU."""
