"""The `mps-transforms` command. `main.py` parses the command line, and each subcommand has a module of its name."""
