"""The command lines that train PPO on the CPU with each library, with the same settings."""

import json
import sys
from pathlib import Path

from mps_transforms._ppo.settings import merged_settings

OURS = "mps-transforms"
PEER = "Stable-Baselines3"


def ppo_command(library, options, folder):
    """Return a command that trains, and writes `metrics.csv` into `folder`.

    `options` is a dict of flags of the `ppo` command, such as `{"seed": 3}`.
    """
    if library == OURS:
        flags = [f"--{name}={value}" for name, value in options.items()]
        return [sys.executable, "-m", "mps_transforms", "ppo", *flags, "--device=cpu", f"--out={folder}"]
    script = Path(__file__).with_name("sb3_ppo.py")
    settings = json.dumps(merged_settings(options))
    return [sys.executable, "-W", "ignore", script, settings, Path(folder, "metrics.csv")]
