"""Run a trained policy, print its returns, and record or export it if asked."""

from __future__ import annotations

import argparse
import contextlib
from pathlib import Path

from .._export.export_policy import export_policy
from .._ppo.evaluation import EPISODES, episodes_of, summary
from .._ppo.load_policy import read_run, restore
from .._ppo.run_folder import BEST
from .._ppo.settings import Settings
from . import exports
from .arguments import count, seed
from .video import check_target, recording


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("path", metavar="RUN", type=Path, help="the folder of a ppo run, or its checkpoint.pt")
    add("--best", action="store_true", help="play the best checkpoint of a run with --eval-every, not its last")
    add("--env", metavar="ID", help="the run's module:id, to trust a module that lies in the run's own folder")
    add("--episodes", metavar="N", type=count(most=10_000), help=f"default: {EPISODES}, or 1 with --video")
    add("--video", metavar="FILE", type=Path, help="record the episodes in this .gif or .mp4")
    add("--seed", metavar="S", type=seed, help="default: the one that ppo evaluated with")
    add("--export", metavar="FILE", type=Path, help="write the policy with its statistics to this .pt2 or .onnx")


def run(args: argparse.Namespace) -> int:
    target = args.export and exports.check_target(args.export)
    video = args.video and check_target(args.video)
    saved = read_run(_best_of(args.path) if args.best else args.path, args.env)
    env, policy = restore(saved, draws=bool(video))
    if target:
        exports.write(export_policy(env, policy), target)
        print(f"Saved {target}")
        if not (args.episodes or video):
            return 0
    episodes = args.episodes or (1 if video else EPISODES)
    first_seed = Settings(**saved["settings"]).evaluation_seed if args.seed is None else args.seed
    played = []
    with contextlib.closing(env), recording(env, video) if video else contextlib.nullcontext() as watch:
        for episode in episodes_of(env, policy, episodes, first_seed, watch):
            played.append(episode)
            print(f"Episode {len(played)}: {episode}", flush=True)
    if video:
        print(f"Saved {video}")
    if episodes > 1:
        print(summary(played))
    return 0


def _best_of(path: Path) -> Path:
    path = path.expanduser()
    if not (best := path.with_name(BEST) if path.is_file() else path / BEST).is_file():
        raise FileNotFoundError(f"There is no {best}. Train with --eval-every, or leave --best out.")
    return best
