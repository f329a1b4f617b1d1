"""The collectors that `make_collector` returns: TorchRL's own, acting on the CPU and delivering batches to the GPU."""
