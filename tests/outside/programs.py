"""Run the programs of a pytorch/rl checkout on the CPU, on stock `mps` and under `run`, and print a table."""

import argparse
import ast
import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).parent
ON_MPS = HERE.parent / "softmps" / "run"
TABLE = tomllib.loads((HERE / "programs.toml").read_text())
QUIET = {"SDL_VIDEODRIVER": "dummy", "MPLBACKEND": "agg", "WANDB_MODE": "disabled", "HF_HUB_OFFLINE": "1"}
SECONDS = 240
ERROR = re.compile(r"^[\w.]*(?:Error|Exception)\b.*", re.M)


def with_lines(source, lines):
    """`source` with new values in the first assignment to each of `lines`, and every line where it was."""
    rows = source.splitlines(keepends=True)
    assignments = sorted((n for n in ast.walk(ast.parse(source)) if isinstance(n, ast.Assign)), key=lambda n: n.lineno)
    for name, value in lines.items():
        node = next(each for each in assignments if ast.unparse(each.targets[0]) == name)
        blank = ["\n"] * (node.end_lineno - node.lineno)
        rows[node.lineno - 1 : node.end_lineno] = [f"{' ' * node.col_offset}{name} = {value}\n", *blank]
    return "".join(rows)


def run(checkout, path, way, log):
    """The outcome of one program in one way, as a cell of the table."""
    entry, device = TABLE["programs"][path], "cpu" if way == "cpu" else "mps"
    with tempfile.TemporaryDirectory() as folder:
        script = Path(shutil.copytree((checkout / path).parent, Path(folder, "copy")), Path(path).name)
        source = with_lines(script.read_text(), entry.get("lines", {}))
        if entry.get("names_cuda"):
            source = re.sub(r'"cuda(:0)?"', '"cpu"' if way == "cpu" else '"mps:0"', source)
        script.write_text(source)
        settings = entry.get("settings", "").format(**TABLE["shared"], device=device).format(device=device).split()
        report = Path(folder, "counts.json")
        start = [sys.executable] if way == "cpu" else [ON_MPS, sys.executable, HERE / "probe.py", report, way]
        start += ["--device", "mps"] if way == "run" and entry.get("asks_cuda") else []
        variables = os.environ | QUIET | {"OMP_NUM_THREADS": "1", "HYDRA_FULL_ERROR": "1", "TMPDIR": folder}
        with log.open("w") as output:
            options = {"stdout": output, "stderr": output, "stdin": subprocess.DEVNULL, "start_new_session": True}
            process = subprocess.Popen([*start, script, *settings], cwd=folder, env=variables, **options)
            status = wait(process, log)
        if status is None and not ERROR.search(log.read_text(errors="replace")):
            return f"no end in {SECONDS} s"
        return failure(log.read_text(errors="replace")) if status != 0 else success(report)


def wait(process, log):
    """The exit status, or `None` after ending the process. One that has failed often waits for its workers for ever."""
    deadline = time.monotonic() + SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        time.sleep(0.5)
        if ERROR.search(log.read_text(errors="replace")):
            deadline = min(deadline, time.monotonic() + 10)
    if (status := process.poll()) is None:
        # The process may have ended since the poll. macOS then refuses to signal a group that holds only zombies.
        with contextlib.suppress(PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    return status


def failure(output):
    errors = ERROR.findall(output) or ["an error"]
    places = re.findall(r'File ".*/copy/(.*)", line (\d+)', output)
    known = {"float64": "float64", "two devices": "same device|mps:0 and cpu", "a device tensor in a worker": "on CPU"}
    cause = next((name for name, text in known.items() if re.search(text, " ".join(errors))), errors[-1][:70])
    return f"fails: {cause}" + "".join(f" (`{file}:{line}`)" for file, line in places[-1:])


def success(report):
    counts = json.loads(report.read_text()) if report.exists() else {}
    if counts and not counts["kernels"]:
        return "runs, on the CPU"
    faults = {"a race": ("races", "orphans"), "a second thread": ("off_thread",)}
    found = [f"**{fault}**" for fault, names in faults.items() if any(map(counts.get, names))]
    waits = [f"{each:,} waits" if each != 1 else "1 wait" for each in counts.get("batch_waits", ())]
    return ", ".join(["runs", *waits, *counts.get("paths", ()), *found])


def row(args, path):
    cells = {}
    for way in ("cpu", "stock", "run"):
        name = args.out / f"{path.partition('/')[2].replace('/', '.')}.{way}"
        if way == "cpu" and TABLE["programs"][path].get("only_on_mps"):
            cells[way] = "runs"
            continue
        if (way == "stock" and {"idle", "asks_cuda"} & TABLE["programs"][path].keys()) or cells.get(
            "cpu", "runs"
        ) != "runs":
            cells[way] = ""
            continue
        if not (args.keep and way in args.keep and name.exists()):
            name.write_text(run(args.checkout, path, way, name.with_name(f"{name.name}.log")))
        cells[way] = name.read_text()
    return cells


def is_fault(path, cells):
    """Whether `run` lets down a program that works on the CPU."""
    ours, line = cells["run"], TABLE["programs"][path].get("fails_at")
    expected = ours.endswith(f"{Path(path).name}:{line}`)") if line else ours.startswith("runs") and "**" not in ours
    return cells["cpu"] == "runs" and not expected


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--only", default="", help="a pattern for the programs' paths")
    parser.add_argument("--keep", nargs="*", choices=["cpu", "stock", "run"], help="reuse these earlier outcomes")
    parser.add_argument("--out", type=Path, default=Path("runs/programs"), help="where each run's output goes")
    args = parser.parse_args()
    if not (args.checkout / "sota-implementations").is_dir():
        parser.error(f"{args.checkout} is no checkout of pytorch/rl")
    args.out.mkdir(parents=True, exist_ok=True)
    print("| Program | CPU | Stock on `mps` | Under `run` |\n| --- | --- | --- | --- |")
    paths, faults = [path for path in TABLE["programs"] if re.search(args.only, path)], []
    with ThreadPoolExecutor(2) as pool:
        for path, cells in zip(paths, pool.map(lambda path: row(args, path), paths), strict=True):
            short = path.removeprefix("sota-implementations/").replace("sphinx-tutorials/", "")
            print(f"| `{short}` | {' | '.join(cells.values())} |", flush=True)
            faults += [short] if is_fault(path, cells) else []
    return f"Not as expected under run: {', '.join(faults)}" if faults else 0


if __name__ == "__main__":
    sys.exit(main())
