"""What acts: a CPU copy of the policy, in this process or another, and the env as that copy sees it."""
