"""PPO, with a learner that never waits for the device inside a batch, and the runs that it saves."""
