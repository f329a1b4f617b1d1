"""Small random programs that were written for CUDA, and a stand-in for a PyTorch that has one CUDA GPU."""

import builtins
import dataclasses
import types

PRELUDE = """
import types
import torch
import torch as th
from torch import cuda as gpu_module
from torch.cuda import is_available, device_count as count
seen = []
settings = types.SimpleNamespace(on=True, off=False, use_cuda=torch.cuda.is_available())
flag0, flag1, flag2 = True, False, is_available()
device0, device1 = 'cpu', 'cuda'
tensor0, tensor1 = torch.tensor(1), torch.tensor(2)
def choose(wanted, device='cuda'):
    if not wanted:
        return 'cpu'
    return device
"""
QUESTIONS = ["torch.cuda.is_available()", "th.cuda.device_count() > 0", "gpu_module.is_available()", "count() == 1"]
FLAGS = ["flag0", "flag1", "flag2", "settings.on", "settings.off", "settings.use_cuda", "torch.cuda.device_count() > 1"]


def random_program(draw):
    """Source code that notes values in its list `seen`."""

    def one_of(depth, leaves, templates):
        """A leaf, or a template in which each of {c}, {d} and {t} is a random condition, device or tensor."""
        text = draw.choice(templates if depth and draw.random() < 0.7 else leaves)
        for field, make in (("{c}", condition), ("{d}", device), ("{t}", tensor)):
            while field in text:
                text = text.replace(field, f"({make(depth - 1)})", 1)
        return text

    def condition(depth):
        logic = ["not {c}", "{c} and {c}", "{c} or {c}", "{t}.is_cuda", "{t}.device == torch.device('cuda:0')"]
        comparisons = ["{d} == 'cuda'", "{d} != 'cpu'", "{d} in ('cuda', 'cuda:0')", "'cuda' in {d}", "{d} == {d}"]
        names = ["{d}.startswith('cuda')", "{t}.device.type == 'cuda'", "str({t}.device) != 'cuda:0'"]
        return one_of(depth, QUESTIONS + FLAGS, logic + comparisons + names)

    def device(depth):
        templates = ["{d} if {c} else {d}", "choose({c})", "choose({c}, device={d})", "torch.device({d}).type"]
        return one_of(depth, ["'cuda'", "'cuda:0'", "'cpu'", "device0", "device1"], templates)

    def tensor(depth):
        templates = ["{t}.cuda()", "{t}.cpu()", "{t}.to({d})", "{t} if {c} else {t}", "torch.tensor(3, device={d})"]
        return one_of(depth, ["tensor0", "tensor1"], templates)

    def block(depth, in_function):
        lines = []
        for _ in range(draw.randint(1, 3)):
            kind = draw.choice(["assign", "note", "note", "if", "def", "return"])
            if kind == "if" and depth:
                lines += [f"if {condition(2)}:", *indented(block(depth - 1, in_function))]
                lines += ["else:", *indented(block(depth - 1, in_function))] if draw.random() < 0.5 else []
            elif kind == "def" and depth and not in_function:
                lines += ["def function():", *indented(block(depth - 1, True)), "seen.append(function())"]
            elif kind == "return" and in_function:
                lines.append(f"return {device(2)}")
            elif kind == "assign" and not in_function:
                name, make = draw.choice([("flag", condition), ("device", device), ("tensor", tensor)])
                lines.append(f"{name}{draw.randint(0, 1)} = {make(2)}")
            else:
                lines.append(f"seen.append(({condition(2)}, {device(2)}, ({tensor(2)}).item()))")
        return lines

    last = "seen.append((flag0, flag1, device0, device1, str(tensor0.device), str(tensor1.device)))"
    return PRELUDE + "\n".join([*block(3, False), *block(3, False), last])


def indented(lines):
    return [f"    {line}" for line in lines]


@dataclasses.dataclass(frozen=True)
class Device:
    name: str

    @property
    def type(self):
        return self.name.partition(":")[0]

    def __str__(self):
        return self.name


class Tensor:
    def __init__(self, value, device="cpu"):
        self.value = value
        self.is_cuda = device.startswith("cuda")
        self.device = Device("cuda:0" if self.is_cuda else "cpu")

    def to(self, device):
        return Tensor(self.value, device)

    def cuda(self):
        return self.to("cuda")

    def cpu(self):
        return self.to("cpu")

    def item(self):
        return self.value


def on_one_cuda_gpu(source):
    """Run `source` as it is, with the stand-in as its `torch`, and return its variables."""
    cuda = types.SimpleNamespace(is_available=lambda: True, device_count=lambda: 1)
    modules = {"torch": types.SimpleNamespace(cuda=cuda, device=Device, tensor=Tensor), "torch.cuda": cuda}

    def import_module(name, *arguments):
        return modules[name] if name in modules else __import__(name, *arguments)

    variables = {"__builtins__": vars(builtins) | {"__import__": import_module}}
    exec(source, variables)
    return variables
