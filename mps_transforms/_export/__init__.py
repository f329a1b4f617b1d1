"""A policy with its env's transforms, as a program that needs only PyTorch."""
