"""`mps_ready` and `ReadyEnv`: the transforms in the right order, around a simulator on its own device."""
