"""The three transforms: `SafeDeviceCast` and `KeyedDeviceCast` in `casts.py`, and `ObservationNorm` in `norm.py`.

Each works in any TorchRL env, replay buffer or module. The other files mainly serve `ObservationNorm`.
"""
