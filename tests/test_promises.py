"""The two promises of CONTRIBUTING.md.

The names, arguments and flags here are those that the manual shows. One may go only with its upgrade step in
CHANGELOG.md, and others may come. The saved files stay for good.

`saved/` holds what format version 1 wrote on `mps`. The checkpoint is from 64 frames of `ppo` on Pendulum-v1, with all
but 8 units of each layer zeroed so that it compresses. Each `transforms-*.pickle` is from the release of that
format version.

`run-2` and `run-2-images` are runs of format version 2 whose `best.pt` has no score. That of `run-2-scored` has one.
`run-2` and `run-3`, which has format version 3, are runs of `--preset wide`.
"""

import gzip
import inspect
import io
import os
import pickle
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from device import DEVICE, NAME
from kit import linear_policy
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torchrl.envs import StepCounter
from torchrl.modules import MLP

import mps_transforms
from mps_transforms import ObservationNorm, load_policy, make_collector, mps_ready
from mps_transforms._cli.main import main
from mps_transforms._old_names import MOVED
from mps_transforms._ppo import metrics
from mps_transforms._ppo.training import Training

SAVED = Path(__file__).with_name("saved")
CHECKPOINT = gzip.decompress((SAVED / "checkpoint-1.pt.gz").read_bytes())
STATS = "reduce_dim=None, cat_dim=None, key=None, keep_dims=None"
SIGNATURES = {
    "KeyedDeviceCast.__init__": "(self, device, keys)",
    "KeyedDeviceCast.for_policy": "(policy)",
    "ObservationNorm.init_stats": f"(self, num_iter=1000, {STATS})",
    "ReadyEnv.collector_kwargs": "(self)",
    "ReadyEnv.init_stats": f"(self, num_iter=1000, {STATS})",
    "SafeDeviceCast.__init__": "(self, device=None)",
    "diagnose": "(env, policy=None, *, device=None, replay_buffer=None)",
    "install": "(device=None)",
    "load_policy": "(path, device=None)",
    "ready_buffer": "(buffer, device=None)",
    "make_collector": "(env, policy=None, *, act_on=None, lean=None, **collector_kwargs)",
    "mps_ready": "(env, *transforms, device=None, keys=None, normalize=False, stats_frames=1000, num_envs=None)",
    "watch_transfers": "()",
}
FLAGS = {
    "ppo": "--env --frames --device --seed --out --act-on --envs --workers --compile --resume --overwrite"
    " --preset --batch --minibatch --epochs --lr --hidden --envpool --logger"
    " --env-arg --gamma --gae-lambda --clip --entropy --eval-every --processes",
    "play": "--episodes --video --seed --export --best --env",
    "bench": "--env --envs --json --device --frames --repeats --make --hidden --minibatch",
    "check": "--device",
    "run": "-m --device",
}


def test_the_public_names():
    assert set(mps_transforms.__all__) >= {name.split(".")[0] for name in SIGNATURES}


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_call_that_the_manual_shows_keeps_its_meaning(name):
    target = mps_transforms
    for part in name.split("."):
        target = getattr(target, part)
    bare = [each.replace(annotation=each.empty) for each in inspect.signature(target).parameters.values()]
    promised = re.findall(r"\w+", SIGNATURES[name])
    kept = [each for each in bare if each.name in promised or each.default is each.empty]
    assert str(inspect.Signature(kept)) == SIGNATURES[name]
    assert all(each.kind is each.KEYWORD_ONLY for each in bare if each.name not in promised)


@pytest.mark.parametrize("command", FLAGS)
def test_the_flags(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    assert set(FLAGS[command].split()) <= set(capsys.readouterr().out.replace(",", " ").split())


@pytest.mark.processes
def test_importing_loads_no_library_of_the_command_and_changes_no_setting():
    program = """
import multiprocessing, sys, torch, torchrl.collectors, torchrl.envs
def settings():
    return torch.get_num_threads(), torch.get_default_dtype(), multiprocessing.get_start_method(), torch.mps.synchronize
before = settings()
import mps_transforms
print(settings() == before, sorted({"gymnasium", "matplotlib", "rich"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "True []"


def test_saved_state_dicts_load():
    saved = torch.load(SAVED / "states-1.pt", weights_only=True)
    norm = ObservationNorm(in_keys=["observation"])
    norm.load_state_dict(saved["norm"])
    torch.testing.assert_close(norm.state_dict(), saved["norm"], rtol=0, atol=0)
    env, other = (mps_ready("Pendulum-v1", StepCounter(), device=DEVICE, normalize=True, stats_frames=2) for _ in "ab")
    env.load_state_dict(saved["env"])
    collector = make_collector(other, policy := linear_policy(3), frames_per_batch=8)
    collector.load_state_dict(saved["collector"])
    assert env.transform[0].loc.equal(norm.loc) and other.transform[0].scale.equal(norm.scale)
    assert policy.module.weight.cpu().equal(saved["collector"]["policy_state_dict"]["module.weight"])
    assert collector.state_dict()["frames"] == 8


def test_statistics_that_a_torchrl_checkpoint_holds_as_bits_load():
    env = mps_ready("Pendulum-v1", device=DEVICE, normalize=True, stats_frames=2)
    ones = {"float64_bits": torch.full((3,), 0x3FF0000000000000, device=DEVICE)}
    env.load_state_dict(env.state_dict() | {"transforms.0.loc": ones, "transforms.0.scale": ones})
    assert env.transform[0].loc.tolist() == env.transform[0].scale.tolist() == [1, 1, 1]


def resume(folder, content, *arguments):
    (folder / "checkpoint.pt").write_bytes(content)
    return main(["ppo", "--resume", "--device", NAME, "--out", str(folder), *arguments])


def test_a_saved_checkpoint_opens_whole(tmp_path):
    assert resume(tmp_path, CHECKPOINT) == 0
    before, after = (
        torch.load(file, weights_only=True) for file in (io.BytesIO(CHECKPOINT), tmp_path / "checkpoint.pt")
    )
    for state in (before, after):
        state["optimizer"] = state["optimizer"]["state"]
    del after["env"]["transforms.0.in_keys"]
    for name in ("env", "actor", "critic", "optimizer"):
        torch.testing.assert_close(after[name], before[name], rtol=0, atol=0)
    rows = [{name: row[name] for name in before["metrics"][0]} for row in metrics.read(tmp_path / "metrics.csv", 64)]
    assert (after["settings"], rows, after["frames"]) == (before["settings"], before["metrics"], 64)


def test_a_saved_checkpoint_trains_on_and_plays(tmp_path):
    assert resume(tmp_path, CHECKPOINT, "--frames", "128") == 0
    after = torch.load(tmp_path / "checkpoint.pt", weights_only=True)
    assert [row["frames"] for row in metrics.read(tmp_path / "metrics.csv", 128)] == [64, 128]
    assert after["optimizer"]["state"][15]["step"] == 20
    assert main(["play", str(tmp_path), "--episodes", "1"]) == 0


@pytest.mark.parametrize("run", ["run-2", "run-2-images", "run-2-scored", "run-3"])
def test_a_saved_run_plays_and_trains_on(run, tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(SAVED.parent.parent / "benchmarks")
    folder = shutil.copytree(SAVED / run, tmp_path / "run")
    best = max(row["eval_return"] for row in metrics.read(folder / "metrics.csv", 128))
    assert main(["play", str(folder), "--best"]) == 0 and f"episodes: {best:.1f}" in capsys.readouterr().out
    assert main(["ppo", "--resume", "--device", NAME, "--out", str(folder), "--frames", "192"]) == 0
    assert (folder / "metrics.csv").read_text().startswith((SAVED / run / "metrics.csv").read_text())
    assert torch.load(folder / "checkpoint.pt")["optimizer"]["state"][0]["step"] == 3


@pytest.mark.parametrize(("run", "adds_mean"), [("run-2", True), ("run-3", False)])
def test_a_saved_wide_critic_predicts_the_same_values_however_often_it_is_resumed(run, adds_mean, tmp_path):
    def critic_output(checkpoint):
        critic = MLP(3, 1, num_cells=[4])
        critic.load_state_dict(checkpoint["critic"])
        return critic(torch.eye(3))

    before = torch.load(SAVED / run / "checkpoint.pt", weights_only=True)
    statistics = before["returns"]
    scale = (statistics["m2"] / statistics["count"]).sqrt()
    values = critic_output(before) * scale + (statistics["mean"] if adds_mean else 0)
    assert statistics["mean"].abs() > 1
    folder = shutil.copytree(SAVED / run, tmp_path / "run")
    for _ in range(2):
        assert main(["ppo", "--resume", "--device", NAME, "--out", str(folder)]) == 0
        after = torch.load(folder / "checkpoint.pt", weights_only=True)
        assert after["format_version"] == 3
        torch.testing.assert_close(critic_output(after) * scale, values)
        for name in ("actor", "returns"):
            torch.testing.assert_close(after[name], before[name], rtol=0, atol=0)


@pytest.mark.parametrize("run", ["run-2", "run-2-scored"])
@pytest.mark.parametrize("margin", [-0.5, 0.5])
def test_a_saved_run_keeps_its_best_until_that_is_beaten_even_without_its_metrics(run, margin, tmp_path, monkeypatch):
    folder = shutil.copytree(SAVED / run, tmp_path / "run")
    best = max(row["eval_return"] for row in metrics.read(folder / "metrics.csv", 128))
    (folder / "metrics.csv").unlink()
    monkeypatch.setattr(Training, "_evaluate", lambda training: best + margin)
    assert main(["ppo", "--resume", "--device", NAME, "--out", str(folder), "--frames", "192", "--seed", "5"]) == 0
    is_kept = (folder / "best.pt").read_bytes() == (SAVED / run / "best.pt").read_bytes()
    assert is_kept == (margin < 0)


def test_a_saved_best_checkpoint_has_its_score():
    best = torch.load(SAVED / "run-2-scored/best.pt", weights_only=True)
    rows = metrics.read(SAVED / "run-2-scored/metrics.csv", 128)
    assert (best["format_version"], best["eval_return"]) == (2, max(row["eval_return"] for row in rows))


def test_the_metrics_of_format_version_1_get_todays_columns(tmp_path):
    (row,) = torch.load(io.BytesIO(CHECKPOINT), weights_only=True)["metrics"]
    cells = ["" if value is None else str(value) for value in row.values()]
    (tmp_path / "metrics.csv").write_text(f"{','.join(row)}\n{','.join(cells)}\n")
    assert resume(tmp_path, CHECKPOINT, "--frames", "128") == 0
    first, second = metrics.read(tmp_path / "metrics.csv", 128)
    assert first["loss"] == row["loss"] and second["kl"] is not None


def test_edited_metrics_of_format_version_1_keep_their_notes_and_get_the_checkpoints_rows(tmp_path):
    (tmp_path / "metrics.csv").write_text("frames;note;episodes\n;mine;\n")
    assert resume(tmp_path, CHECKPOINT) == 0
    assert (tmp_path / "metrics.csv").read_text() == "frames;note;episodes\n;mine;\n64;;0\n"


@pytest.mark.parametrize("run", ["saved", "new"])
def test_the_documented_format_is_enough_to_rebuild_what_load_policy_gives(run, tmp_path):
    file = tmp_path / "checkpoint.pt"
    if run == "saved":
        file.write_bytes(CHECKPOINT)
    else:
        assert main(["ppo", "--device", NAME, "--frames", "64", "--out", str(tmp_path)]) == 0
    saved = torch.load(file, weights_only=True)
    env = mps_ready(saved["settings"]["env"], normalize=True, device=DEVICE)
    env.load_state_dict(saved["env"])
    low, high = env.action_spec.space
    features = env.observation_spec["observation"].shape[-1]
    net = torch.nn.Sequential(MLP(features, 2 * len(low), num_cells=[256] * 3), NormalParamExtractor()).to(env.device)
    net.load_state_dict(saved["actor"])

    def act(observation):
        mean, _ = net(observation)
        return low + (mean.tanh() + 1) / 2 * (high - low)

    episodes = []
    for each, policy in ((env, TensorDictModule(act, ["observation"], ["action"])), load_policy(file, DEVICE)):
        each.set_seed(0)
        with torch.no_grad():
            episodes.append(each.rollout(4, policy)["action"].cpu())
    torch.testing.assert_close(*episodes, atol=1e-4, rtol=1e-4)


class RunsCode:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def written(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def edited(**changes):
    return written(torch.load(io.BytesIO(CHECKPOINT), weights_only=True) | changes)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: b"", "truncated"),
        (lambda: CHECKPOINT[:100_000], "truncated"),
        (lambda: CHECKPOINT[:500_000] + b"\x01" + CHECKPOINT[500_001:], "damaged"),
        (lambda: b"frames,mean_return\n", "not a checkpoint"),
        (lambda: written({"weight": torch.ones(1)}), "wasn't written by"),
        (lambda: edited(format_version=4), "newer than this release"),
        (lambda: edited(format_version=None), "damaged"),
        (lambda: edited(returns={}), "damaged: its critic or 'returns'"),
        (lambda: edited(actor=None), "no 'actor'"),
        (lambda: edited(extra=RunsCode()), "not a checkpoint"),
    ],
    ids=["empty", "truncated", "flipped bit", "text", "foreign", "newer", "no version", "stats", "incomplete", "code"],
)
def test_any_other_file_is_refused_in_one_line_and_left_alone(content, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert resume(tmp_path, content := content()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [content]


def test_a_pickled_ready_buffer_opens_whole():
    buffer = pickle.loads((Path(__file__).parent / "saved" / "buffer-1.pickle").read_bytes())
    buffer.extend(buffer[:1].clone())
    assert buffer[:]["reward"].flatten().tolist() == [0, 1, 2, 3, 0] and len(buffer.sample(2)) == 2


@pytest.mark.parametrize("version", [1, 2])
def test_pickled_transforms_open_whole(version):
    saved = pickle.loads((SAVED / f"transforms-{version}.pickle").read_bytes())
    assert saved["in an env"].loc.equal(saved["loc"]) and saved["in an env"].scale.equal(saved["scale"])
    assert saved["given"](TensorDict(observation=torch.full((3,), 3.0)))["observation"].tolist() == [1, 0.5, 0]
    assert not saved["uncalibrated"].initialized
    assert [cast(TensorDict(observation=torch.ones(1).double()))["observation"].dtype for cast in saved["casts"]] == [
        torch.float32
    ] * 2
    env = mps_ready("Pendulum-v1", saved["given"], device=DEVICE)
    assert env.rollout(2)["observation"].shape == (2, 3)


def test_every_old_name_leads_to_a_class_or_a_function():
    for module, members in MOVED.items():
        for name in members:
            assert callable(pickle.loads(f"cmps_transforms.{module}\n{name}\n.".encode()))


@pytest.mark.parametrize("name", ["KeyedDeviceCast", "ObservationNorm", "ReadyEnv", "SafeDeviceCast"])
def test_a_pickle_names_a_public_class_by_its_public_name(name):
    assert pickle.dumps(getattr(mps_transforms, name), protocol=0).startswith(f"cmps_transforms\n{name}\n".encode())


def test_pickled_running_statistics_keep_their_counts_and_their_sharing():
    saved = pickle.loads((SAVED / "transforms-2.pickle").read_bytes())
    norm, state = saved["running"], saved["running state"]
    expected = {name.removeprefix("transforms.0."): value for name, value in state.items() if "in_keys" not in name}
    torch.testing.assert_close(dict(norm.state_dict()), expected, rtol=0, atol=0)
    assert saved["follower"].stats is norm.stats and saved["in a batch"].initialized
    sample = saved["buffer"].sample(1)["observation"].cpu()
    torch.testing.assert_close(sample[0], (1 - saved["loc"]) / saved["scale"])
