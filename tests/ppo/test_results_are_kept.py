"""Whatever a person or a kill does to a run's folder, `ppo` keeps the best policy and the metrics."""

import csv
import io
import math
import shutil
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from device import NAME

from mps_transforms._cli.main import main
from mps_transforms._ppo import metrics
from mps_transforms._ppo.run_folder import RunFolder
from mps_transforms._ppo.training import Training

BEST, LAST, METRICS = Path("run/best.pt"), Path("run/checkpoint.pt"), Path("run/metrics.csv")


class Paid(gymnasium.Env):
    """An episode has two steps, and its return is `pay` whatever the actions are."""

    observation_space = action_space = gymnasium.spaces.Box(-1, 1, (1,))
    pay = 0.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return self.np_random.random(1, np.float32), Paid.pay / 2, False, False, {}


def ppo(frames, pay, *options):
    Paid.pay = pay
    assert main(["ppo", "--device", NAME, "--out", "run", "--frames", str(frames), *options]) == 0


def resume(frames=48, pay=1.5, *options):
    ppo(frames, pay, "--resume", *options)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A folder with a run of two batches of 16 frames. Both scored 20.5, so the first is the best."""
    folder = tmp_path_factory.mktemp("trained")
    spec = gymnasium.envs.registration.EnvSpec("Paid-v0", Paid, max_episode_steps=2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(gymnasium.registry, spec.id, spec)
        patch.setattr("mps_transforms._ppo.environment.STATS_FRAMES", 8)
        patch.chdir(folder)
        ppo(32, 20.5, "--env=Paid-v0", "--batch=16", "--epochs=1", "--hidden=4", "--eval-every=16")
        yield folder


@pytest.fixture(autouse=True)
def in_a_copy_of_the_run(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(trained, tmp_path / "copy"))


def best():
    saved = torch.load(BEST)
    return saved["frames"], saved.get("eval_return")


def edit_best(**changes):
    torch.save(torch.load(BEST) | changes, BEST)


def remove_the_score():
    saved = torch.load(BEST)
    del saved["eval_return"]
    torch.save(saved, BEST)


def returns():
    return [(row["frames"], row["mean_return"]) for row in metrics.read(METRICS, 10**6)]


def frames_in_the_file():
    return [row["frames"] for row in csv.DictReader(METRICS.read_text().splitlines())]


def before_the_batch_after(frames, action, monkeypatch):
    stock = Training.advance

    def advance(training):
        if training.frames == frames:
            action()
        return stock(training)

    monkeypatch.setattr(Training, "advance", advance)


def test_only_the_best_checkpoint_has_a_score_and_only_a_higher_score_replaces_it():
    assert best() == (16, 20.5) and "eval_return" not in torch.load(LAST)
    resume(48, 20.5)
    assert best() == (16, 20.5)
    resume(64, 21)
    assert best() == (64, 21)


@pytest.mark.parametrize("options", [[], ["--seed=7"], ["--eval-every=0"]], ids=str)
def test_the_best_checkpoint_outlives_the_metrics(options):
    before = BEST.read_bytes()
    METRICS.unlink()
    resume(48, 1.5, *options)
    resume(64, 1.5, "--eval-every=16")
    assert BEST.read_bytes() == before


def test_a_score_in_the_metrics_does_not_keep_a_better_policy_out():
    METRICS.write_text(METRICS.read_text().replace("20.5", "999.5"))
    resume(48, 21)
    assert best() == (48, 21)


@pytest.mark.parametrize(("later_pay", "expected"), [(1.5, (16, None)), (30, (64, 30))])
def test_a_best_checkpoint_without_a_score_is_evaluated(later_pay, expected, monkeypatch):
    remove_the_score()
    METRICS.unlink()
    before_the_batch_after(48, lambda: setattr(Paid, "pay", later_pay), monkeypatch)
    resume(64, 20.5)
    assert best() == expected


def test_evaluating_the_best_checkpoint_leaves_training_as_it_was():
    shutil.copytree("run", "start")
    resume(64)
    expected = torch.load(LAST)["actor"]
    shutil.copytree("start", "run", dirs_exist_ok=True)
    remove_the_score()
    resume(64)
    torch.testing.assert_close(torch.load(LAST)["actor"], expected)


def test_a_stop_between_the_best_and_the_last_checkpoint_keeps_the_best(monkeypatch):
    stock = RunFolder._write

    def write(folder, name, *arguments, **options):
        stock(folder, name, *arguments, **options)
        if name == "best.pt":
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(RunFolder, "_write", write)
        patch.setattr(Paid, "pay", 30)
        assert main(["ppo", "--resume", "--device", NAME, "--out", "run", "--frames", "48"]) == 130
    assert torch.load(LAST)["frames"] == 32
    resume(48, 25)
    assert best() == (48, 30) and frames_in_the_file() == ["16", "32", "48"]


def test_a_nan_score_is_never_the_best(monkeypatch):
    monkeypatch.setattr(Training, "_evaluate", lambda training: math.nan)
    resume(48)
    assert best() == (16, 20.5)
    BEST.unlink()
    resume(64)
    assert not BEST.exists()


def test_the_next_evaluation_replaces_a_best_checkpoint_that_was_deleted(monkeypatch):
    before_the_batch_after(48, BEST.unlink, monkeypatch)
    resume(64)
    assert best() == (64, 1.5)


UNUSABLE = {
    "truncated": lambda: BEST.write_bytes(BEST.read_bytes()[:500]),
    "newer": lambda: edit_best(format_version=4),
    "NaN score": lambda: edit_best(eval_return=math.nan),
    "another env": lambda: edit_best(settings={"env": "foreign:Task-v0"}, eval_return=None),
}


@pytest.mark.parametrize("way", UNUSABLE)
def test_a_best_checkpoint_that_can_not_be_compared_is_kept_under_another_name(way, capsys):
    UNUSABLE[way]()
    before = BEST.read_bytes()
    Path("run/best-kept-1.pt").write_text("earlier")
    resume()
    (line,) = capsys.readouterr().err.splitlines()
    assert "kept as best-kept-2.pt" in line and best() == (48, 1.5)
    assert Path("run/best-kept-2.pt").read_bytes() == before and Path("run/best-kept-1.pt").read_text() == "earlier"


@pytest.mark.parametrize("go_back", [shutil.copy, shutil.move], ids=["copied", "renamed"])
def test_a_run_goes_on_from_its_best_checkpoint_and_keeps_the_later_rows_in_a_copy(go_back, capsys):
    before = METRICS.read_bytes()
    go_back(BEST, LAST)
    resume()
    assert best() == (16, 20.5) and "eval_return" not in torch.load(LAST)
    assert returns() == [(16, 20.5), (32, 1.5), (48, 1.5)] and frames_in_the_file() == ["16", "32", "48"]
    assert Path("run/metrics-kept-1.csv").read_bytes() == before and "metrics-kept-1.csv" in capsys.readouterr().err


# Each is a file as a spreadsheet or an editor saves it, and how the row of the next batch must follow it.
SAVED_AGAIN = {
    "semicolons": (b"frames;mean_return\r\n16;20,5\r\n32;20,5\r\n", b"48;1,5\r\n"),
    "semicolons and points": (b"frames;mean_return\n16;20.5\n32;20.5\n", b"48;1.5\n"),
    "quoted decimal commas": (b'frames,mean_return\n16,"20,5"\n32,"20,5"\n', b'48,"1,5"\n'),
    "tabs": (b"frames\tmean_return\n16\t20.5\n32\t20.5\n", b"48\t1.5\n"),
    "byte order mark": (b'\xef\xbb\xbf"frames","mean_return"\n"16","20.5"\n"32","20.5"\n', b"48,1.5\n"),
    "carriage returns": (b"frames,mean_return\r16,20.5\r32,20.5\r", b"48,1.5\r"),
    "empty rows": (b"\nframes,mean_return\n16,20.5\n,\n\n32,20.5\n,\n", b"48,1.5\n"),
    "sorted, no last newline": (b"frames,mean_return\r\n32,20.5\r\n16,20.5", b"\r\n48,1.5\r\n"),
    "reordered": (b"episodes,Mean return,Frames\n8,20.5,32\n8,20.5,16", b"\n8,1.5,48\n"),
    "number formats": (b"frames,mean_return\n16.0,2.05E+01\n3.2E+01,20.50\n", b"48,1.5\n"),
    "sep line": (b"sep=;\nframes;mean_return\n16;20,5\n32;20,5\n", b"48;1,5\n"),
    "title and summary": (b"Run 1; frames,\nframes,mean_return\n16,20.5\n32,20.5\nMean,=AVERAGE(B3:B4)\n", b"48,1.5\n"),
    "notes": (b'note,frames,mean_return,frames\n"a,\n""b""",16,20.5,=B2\ncaf\xe9,32,20.5,99\n', b",48,1.5,\n"),
}


@pytest.mark.parametrize("way", SAVED_AGAIN)
def test_a_file_that_a_spreadsheet_saved_keeps_its_bytes_and_gets_rows_in_its_own_layout(way, capsys):
    content, new_row = SAVED_AGAIN[way]
    METRICS.write_bytes(content)
    resume()
    assert METRICS.read_bytes() == content + new_row and capsys.readouterr().err == ""
    assert returns() == [(16, 20.5), (32, 20.5), (48, 1.5)]


@pytest.mark.parametrize(
    ("row", "frames"),
    [('"4,096",0.5', 4096), ("4.096;0,5", 4096), ("4 096;0,5", 4096), ("4.096,00;0,5", 4096), ("4.1E+03,0.5", 4100)],
)
def test_frames_that_are_grouped_or_rounded_up_are_within_their_checkpoint(row, frames):
    header = "frames;loss" if ";" in row else "frames,loss"
    METRICS.write_text(f"{header}\n{row}\n")
    assert metrics.read(METRICS, 4096) == [{"frames": frames, "loss": 0.5}]
    assert metrics.read(METRICS, 4000) == []


@pytest.mark.parametrize(
    "content",
    [
        b"frames;mean_return;note\n16;20,5;\n32;20,5;ok\n48;9,5;late\n",
        b"frames;mean_return;note\n48;9,5;late\n16;20,5;\n32;20,5;ok",
        b"frames;mean_return;note\n16;20,5;\n32;20,5;ok\n48;9",
        b"frames;mean_return;note\n16;20,5;\n32;20,5;ok\n4",
    ],
)
def test_a_row_that_a_kill_left_moves_to_a_copy_and_does_not_appear_twice(content):
    METRICS.write_bytes(content)
    resume()
    assert METRICS.read_bytes() == b"frames;mean_return;note\n16;20,5;\n32;20,5;ok\n48;1,5;\n"
    assert Path("run/metrics-kept-1.csv").read_bytes() == content


def save_a_stale_copy_with_a_note():
    METRICS.write_text("frames;mean_return;note\n16;20,5;mine\n")


@pytest.mark.parametrize(
    "change",
    [
        METRICS.unlink,
        lambda: METRICS.rename("moved.csv"),
        lambda: METRICS.write_text(""),
        save_a_stale_copy_with_a_note,
    ],
    ids=["deleted", "moved", "emptied", "stale"],
)
def test_a_file_that_changes_during_training_gets_the_rows_that_it_lacks(change, monkeypatch):
    before_the_batch_after(48, change, monkeypatch)
    resume(80)
    assert returns() == [(16, 20.5), (32, 20.5), (48, 1.5), (64, 1.5), (80, 1.5)]
    text = METRICS.read_text()
    assert len(text.splitlines()) == 6 and ("mine" in text) == (change is save_a_stale_copy_with_a_note)


@pytest.mark.parametrize(
    "content",
    [
        b"16,20.5\n32,20.5\n",
        b'frames,mean_return,note\n16,20.5,"unclosed\n',
        "frames\tmean_return\n16\t20.5\n".encode("utf-16"),
        b"PK\x03\x04\x00\xff",
    ],
    ids=["no header", "unclosed quote", "UTF-16", "workbook"],
)
def test_a_file_that_can_not_be_understood_is_kept_under_another_name(content, capsys):
    METRICS.write_bytes(content)
    resume()
    (line,) = capsys.readouterr().err.splitlines()
    assert "kept as metrics-kept-1.csv" in line and Path("run/metrics-kept-1.csv").read_bytes() == content
    assert next(csv.reader(io.StringIO(METRICS.read_text()))) == list(metrics.COLUMNS) and returns() == [(48, 1.5)]
