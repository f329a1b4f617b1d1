# Every target sets up what it needs, in .venv. On Linux, `mps` is the software test device, which needs g++.

PYTHON ?= $(shell for name in python3 python3.14 python3.13 python3.12 python3.11; do \
	$$name -c 'import sys; sys.exit(not 11 <= sys.version_info.minor <= 14)' 2>/dev/null && echo $$name && break; done)
BIN := .venv/bin
ON_MPS := $(if $(filter Darwin,$(shell uname)),,tests/softmps/run)

.PHONY: demo test quick rehearsal lint api docs wheel sweep programs matrix soak bench

demo: .venv/.package  ## Train the PPO tutorial's agent. ARGS="--frames 5000" passes options on.
	$(BIN)/mps-transforms ppo $(ARGS)

test: .venv/.test
	$(BIN)/pytest -n 2 --dist loadgroup $(ARGS)

quick: .venv/.test  ## The tests that start no process, for use before each commit.
	$(BIN)/pytest -n 2 --dist worksteal -m "not processes" $(ARGS)

rehearsal: .venv/.test  ## The tests as a Mac runs them: workers spawn, and the device has no counters and rounds otherwise.
	SOFTMPS_REHEARSAL=1 $(BIN)/pytest -n 2 --dist loadgroup $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

api: .venv/.package  ## Write docs/api.md from the docstrings.
	$(BIN)/python tests/api_page.py

docs: .venv/.dev
	$(BIN)/mkdocs build --strict

wheel: .venv/.dev  ## Build the wheel, and train with it outside the checkout.
	tests/try_wheel $(BIN)/python

sweep: .venv/.sweep
	MUJOCO_GL=disable RL_LOGGING_LEVEL=WARNING $(BIN)/python tests/sweeps/all_envs.py

programs: .venv/.programs  ## Run the programs and the device tests of the pytorch/rl checkout at TORCHRL=path.
	@test -n "$(TORCHRL)" || { echo "Name a checkout of pytorch/rl: make programs TORCHRL=../rl"; exit 1; }
	$(BIN)/python tests/outside/oracle.py "$(TORCHRL)"
	$(BIN)/python tests/outside/programs.py "$(TORCHRL)" $(ARGS)

matrix: .venv/.dev
	PATH="$(CURDIR)/$(BIN):$$PATH" nox

soak: .venv/.bench
	$(ON_MPS) $(BIN)/python benchmarks/soak.py

bench: .venv/.bench
	$(ON_MPS) $(BIN)/python benchmarks/collection.py --chart docs/collection.png
	$(ON_MPS) $(BIN)/python benchmarks/cores.py
	$(ON_MPS) $(BIN)/python benchmarks/off_policy.py
	$(ON_MPS) $(BIN)/python benchmarks/shares.py
	$(ON_MPS) $(BIN)/python benchmarks/following.py
	$(ON_MPS) $(BIN)/python benchmarks/scaling.py
	$(ON_MPS) $(BIN)/python benchmarks/training.py
	$(BIN)/python benchmarks/own_tasks.py --chart docs/tasks.png
	$(BIN)/python benchmarks/hopper.py --chart docs/hopper.png

.venv/.package: pyproject.toml
	@test -n "$(PYTHON)" || { echo "Python 3.11 to 3.14 is needed. Try: brew install python@3.14"; exit 1; }
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --upgrade "pip>=25.1"
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.test .venv/.dev .venv/.sweep .venv/.programs .venv/.bench: .venv/.%: .venv/.package
	$(BIN)/pip install --quiet --group $*
	touch $@
