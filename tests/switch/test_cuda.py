"""A rewritten program does what it would do on a machine with one CUDA GPU, with mps in its place."""

import ast
import random
import textwrap
from pathlib import Path

import pytest
import torch
from cuda_programs import on_one_cuda_gpu, random_program

from mps_transforms import install
from mps_transforms._switch.cuda import rewrite

pytestmark = pytest.mark.only_on("mps")
ASK = "torch.cuda.is_available()"
FORK = "is_fork = 'fork' == multiprocessing.get_context('fork').get_start_method()"
RESULTS = {
    f"result = 256 if {ASK} else 32": 256,
    f"result = 'cuda' if {ASK} and False else 'cpu'": "cpu",
    "result = torch.cuda.device_count(), torch.cuda.current_device()": (1, 0),
    "from torch.cuda import is_available as ask, amp\nresult = ask()": True,
    "from torch.cuda import *\nresult = is_available()": True,
    "from torch import nn, cuda\nresult = cuda.is_available()": True,
    "import torch.cuda as gpu\nresult = gpu.is_available()": True,
    "gpu = torch.cuda\nask = gpu.is_available\nresult = ask()": True,
    "result = getattr(torch, 'cuda').is_available()": True,
    "import torch as th\nresult = str(th.device(0))": "mps:0",
    "result = torch.ones(1, device=torch.device('cuda', 0)).device == torch.device(f'cuda:{0}')": True,
    "result = ['cuda:%d' % 0, 'cuda:{}'.format(0), 'cuda:' + '0']": ["mps:0"] * 3,
    "result = torch.ones(1).cuda(0, non_blocking=True).is_cuda, torch.ones(1).is_cuda": (True, False),
    "result = torch.nn.Module.cuda(torch.nn.Linear(1, 1)).weight.is_mps": True,
    "data = tensordict.TensorDict(a=torch.ones(1)).cuda()\nresult = data.is_cuda and data['a'].is_mps": True,
    "result = torch.nn.utils.rnn.pack_sequence([torch.ones(2)]).cuda().is_cuda": True,
    "name = str(torch.ones(1).cuda().device)\nresult = 'cuda' in name, name.startswith('cuda')": (True, True),
    "result = 'cuda' in 'timestamps', 'cuda' in ['cpu', torch.device('cuda').type]": (False, True),
    "sizes = {'cuda': 256, 'cpu': 32}\nresult = sizes[torch.device('cuda').type], sizes['cuda']": (256, 256),
    "match torch.device('cuda').type:\n case 'cuda': result = 1\n case _: result = 2": 1,
    "torch.cuda.set_device(0); torch.cuda.synchronize(0); result = torch.cuda.get_device_name(0)": "mps",
    "with torch.cuda.device(0): result = torch.cuda.get_device_properties(0).total_memory > 0": True,
    f"{FORK}\nresult = 'cuda' if {ASK} and not is_fork else 'cpu', is_fork": ("mps", True),
    f"{FORK}\nfast = {ASK}\nresult = 'cpu' if is_fork or not fast else 'cuda'": "mps",
    # These have a "cuda" that is no device.
    "settings = json.loads('{\"cuda\": 3}')\nresult = settings['cuda'], settings.get('cuda'), 'cuda' in settings": (
        3,
        3,
        True,
    ),
    "args = types.SimpleNamespace(**{'cuda': 4}, is_cuda=5)\nresult = getattr(args, 'cuda'), args.is_cuda": (4, 5),
    "result = 'is cuda here?'.upper()": "IS CUDA HERE?",
    # These read the device from outside the code.
    "name = json.loads('\"cuda\"')\nresult = name == 'cuda', torch.ones(1).to(name).is_mps": (True, True),
    "name = json.loads('\"cuda:0\"')\nresult = str(torch.device(name)), torch.ones(1, device=name).is_mps": (
        "mps:0",
        True,
    ),
}


def run(source):
    """The variables of the rewritten program, and the changes."""
    tree, changes = rewrite(ast.parse(source), "program.py")
    variables = {name: __import__(name) for name in ("json", "multiprocessing", "tensordict", "torch", "types")}
    exec(compile(tree, "program.py", "exec"), variables)
    return variables, changes


@pytest.mark.parametrize("source", RESULTS)
def test_a_program_gives_what_it_would_give_with_one_cuda_gpu(source):
    assert run(source)[0]["result"] == RESULTS[source]


@pytest.mark.parametrize("seed", range(200))
def test_a_random_program_agrees_with_itself_on_a_stand_in_for_cuda(seed):
    source = random_program(random.Random(seed))
    expected = repr(on_one_cuda_gpu(source)["seen"]).replace("cuda", "mps")
    assert repr(run(source)[0]["seen"]) == expected, source


def test_a_class_keeps_its_own_cuda_method():
    source = """
        class Net(torch.nn.Linear):
            def cuda(self, device=None):
                self.moved = True
                return super().cuda(device)
        net = Net(1, 1).cuda()
    """
    net = run(textwrap.dedent(source))[0]["net"]
    assert net.moved and net.weight.is_mps


@pytest.mark.parametrize(
    "source",
    [
        f"result = 'plain'\nif {ASK}:\n result = torch.cuda.CUDAGraph()",
        f"fast = {ASK}\nif not fast:\n result = 'plain'\nelse:\n result = torch.cuda.Stream()",
        f"from torch.cuda import Stream\nresult = Stream() if {ASK} else 'plain'",
        f"if {ASK}:\n result = 'plain'\n use_graphs = True\n if use_graphs:\n  result = torch.cuda.Stream()",
    ],
)
def test_a_branch_that_needs_cuda_itself_is_not_taken_and_is_named(source):
    variables, changes = run(source)
    assert variables["result"] == "plain"
    assert sum("is not taken" in change.description for change in changes) == 1


def test_a_branch_whose_condition_is_about_something_else_is_never_dropped():
    with pytest.raises(RuntimeError):
        run(f"step = 0\nif {ASK}:\n if step % 100 == 0:\n  saved = True\n  torch.cuda.CUDAGraph().replay()")


def test_the_command_line_may_name_cuda_or_mps():
    source = """
        import argparse
        parser = argparse.ArgumentParser()
        parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
        lines = [], ["--device", "cuda"], ["--device", "mps"], ["--device", "cpu"]
        result = [torch.device(parser.parse_args(line).device).type for line in lines]
    """
    assert run(textwrap.dedent(source))[0]["result"] == ["mps", "mps", "mps", "cpu"]


@pytest.mark.parametrize("move", ["cuda(non_blocking=True)", "to('cuda', non_blocking=True)"])
def test_the_source_of_a_non_blocking_upload_may_be_edited_at_once(move):
    assert run(f"source = torch.ones(2)\nresult = source.{move}\nsource.zero_()")[0]["result"].tolist() == [1, 1]


def test_the_seeds_are_those_of_mps():
    first, second = (run("torch.cuda.manual_seed_all(3); x = torch.rand(4, device='cuda')")[0]["x"] for _ in range(2))
    assert torch.equal(first, second)


def test_a_device_from_outside_the_code_is_named_once_with_its_line(caplog):
    with install():
        run('\n\n\nfor name in json.loads(\'["cuda", "cuda", "cpu"]\'): torch.ones(1).to(name)')
    assert caplog.text.count("program.py:4: the device 'cuda' is now 'mps'") == 1


def test_the_docstring_and_future_imports_stay_first_and_an_error_keeps_its_line():
    source = f"'About.'\nfrom __future__ import annotations\nx = {ASK}\n"
    assert run(source)[0]["__doc__"] == "About."
    with pytest.raises(ZeroDivisionError) as caught:
        run(f"{source}y = (\n torch.ones(1).cuda(),\n 1 / 0)")
    assert caught.traceback[-1].lineno + 1 == 6


@pytest.mark.parametrize("module", ["argparse.py", "dataclasses.py", "typing.py"])
def test_code_that_names_no_device_is_left_as_it_is(module):
    tree = ast.parse(Path(ast.__file__).with_name(module).read_text(encoding="utf-8"))
    assert rewrite(tree, module) == (tree, [])
