"""The lean path: a rollout that pays for tensordicts, specs and wrappers once a batch."""
