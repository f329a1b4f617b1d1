"""What acts: the policy, lent to the CPU or copied for a worker or a thread, and the env as it sees it."""
