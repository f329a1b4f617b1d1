"""Run the tests of a pytorch/rl checkout that take a device: on the CPU, on stock `mps`, and under `install()`."""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from programs import HERE, ON_MPS, QUIET

SUITES = {"Transforms": "transforms", "Collectors": "test_collectors.py", "Replay buffers": "rb"}
CAUSES = {  # The first that matches the error and the test's line.
    "The test's own line puts float64 on `mps`": r"float64",
    "An operator that MPS lacks": r"not currently implemented",
    "It asserts on a private part, or on where the policy's input is": r"assert .*\._\w+|assert tensordict\.device",
    "It compares or combines data on `mps` with its own on the CPU": r"same device|mps.*cpu|cpu.*mps|numpy",
    "Another assertion": r"^(AssertionError|assert|Failed)",
    "Another error": "",
}


def outcomes(checkout, way, out, each, keep):
    """By test, what became of it."""
    file = out.resolve() / f"oracle.{way}.jsonl"
    if not (way in keep and file.exists()):
        file.write_text("")
        with tempfile.TemporaryDirectory() as folder, file.with_suffix(".log").open("w") as log:
            tests = shutil.copytree(checkout / "test", Path(folder, "test"))
            variables = {"ORACLE_WAY": way, "ORACLE_OUTCOMES": str(file), "ORACLE_EACH": str(each)}
            variables |= QUIET | {"PYTHONPATH": str(HERE), "OMP_NUM_THREADS": "1"}
            command = [sys.executable, "-m", "pytest", "-p", "their_devices", "-n2", "-q", "--tb=no", "--timeout=90"]
            command = [*([] if way == "cpu" else [ON_MPS]), *command, *SUITES.values()]
            subprocess.run(command, cwd=tests, env=os.environ | variables, stdout=log, stderr=log)
    return {entry["test"]: entry for entry in map(json.loads, file.read_text().splitlines())}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--each", type=int, default=8, help="the most cases of one test function")
    parser.add_argument("--keep", nargs="*", default=[], choices=["cpu", "stock", "run"], help="reuse these outcomes")
    parser.add_argument("--out", type=Path, default=Path("runs/programs"), help="where each run's output goes")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    found = {way: outcomes(args.checkout, way, args.out, args.each, args.keep) for way in ("cpu", "stock", "run")}
    passed = {
        way: {test for test, entry in each.items() if entry["outcome"] == "passed"} for way, each in found.items()
    }

    print("| Tests | Pass on the CPU | Of those, on stock `mps` | Under `install()` |\n| --- | --- | --- | --- |")
    for name, path in SUITES.items():
        counts = [sum(test.startswith(path) for test in passed["cpu"] & passed[way]) for way in passed]
        print(f"| {name} | {' | '.join(map(str, counts))} |")
    causes = Counter()
    for test in passed["cpu"] - passed["run"]:
        entry = found["run"].get(test, {})
        text = f"{entry.get('error')} {entry.get('line')}"
        causes[next(cause for cause, pattern in CAUSES.items() if re.search(pattern, text))] += 1
    print("\n| Cause of a failure under `install()` | Tests |\n| --- | --- |")
    for cause, count in causes.most_common():
        print(f"| {cause} | {count} |")
    harmed = sorted(passed["stock"] - passed["run"])
    print(f"\nThese {len(harmed)} pass on stock `mps` and fail under `install()`:")
    for test in harmed:
        print(f"- `{test}`: {found['run'].get(test, {}).get('line')}")
    return 1 if harmed else 0


if __name__ == "__main__":
    sys.exit(main())
