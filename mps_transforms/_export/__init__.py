"""`export_policy`, which turns a policy and its env's transforms into a program that needs only PyTorch."""
