"""The PPO implementation behind `mps-transforms ppo`, the files that a run saves, and `load_policy`."""
