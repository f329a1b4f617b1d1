name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash  # With pipefail, so that tee hides no failure.

jobs:
  linux:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - run: .ci/run

  macos:
    runs-on: macos-15  # macos-14 reports an mps device that can't allocate.
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.13"
      - name: Install
        run: mkdir -p runs/ci && make .venv/.test
      - name: Require mps
        id: mps
        run: .venv/bin/python -c "from mps_transforms import SafeDeviceCast; SafeDeviceCast('mps')" 2>&1 | tee runs/ci/mps.txt

      # Each of these runs whatever became of the others.
      - name: mps-transforms check
        if: ${{ !cancelled() && steps.mps.outcome != 'skipped' }}
        run: .venv/bin/mps-transforms check 2>&1 | tee runs/ci/check.txt
      - name: make demo
        if: ${{ !cancelled() && steps.mps.outcome == 'success' }}
        run: make demo 2>&1 | tee runs/ci/demo.txt
      - name: mps-transforms bench
        if: ${{ !cancelled() && steps.mps.outcome == 'success' }}
        run: .venv/bin/mps-transforms bench --json runs/ci/bench.json 2>&1 | tee runs/ci/bench.txt
      - name: make test
        if: ${{ !cancelled() && steps.mps.outcome == 'success' }}
        run: make test 2>&1 | tee runs/ci/test.txt

      - uses: actions/upload-artifact@v7
        if: ${{ always() }}
        with:
          name: macos
          path: runs
