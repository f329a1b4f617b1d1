"""The three transforms. Each works in any TorchRL env, replay buffer or module."""
