"""mps-transforms."""
