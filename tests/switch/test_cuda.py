import ast
import random
import textwrap
from pathlib import Path

import pytest

from mps_transforms._switch.cuda import rewrite

ASK = "torch.cuda.is_available()"
CHANGED = {
    f"d = 'cuda' if {ASK} else 'cpu'": "d = 'mps'",
    f"d = torch.device(0) if not fork and {ASK} else torch.device('cpu')": "d = torch.device('mps')",
    f"d = torch.device('cuda:0' if {ASK} and args.cuda else 'cpu')": "d = torch.device('mps')",
    f"d = torch.device(f'cuda:{{gpu}}' if {ASK} else 'cpu')": "d = torch.device('mps')",
    f"device = 'cuda' if {ASK} else 'mps' if has_mps else 'cpu'": "device = 'mps'",
    "d = 'cpu' if not torch.cuda.device_count() else 'cuda:0'": "d = 'mps'",
    f"has = {ASK}\nd = 'cuda' if has else 'cpu'": f"has = {ASK}\nd = 'mps'",
    f"x = x.cuda() if {ASK} else x": "x = x.to('mps')",
    f"if {ASK}:\n d = 'cuda'\nelse:\n d = 'cpu'": "if True:\n d = 'mps'\nelse:\n d = 'cpu'",
    f"if not {ASK}:\n d = 'cpu'\nelse:\n d = torch.device(0)": "if False:\n d = 'cpu'\nelse:\n d = torch.device('mps')",
    f"if {ASK}:\n net.cuda()": "if True:\n net.to('mps')",
    f"if not {ASK}:\n d = 'cpu'": f"if not {ASK}:\n d = 'mps'",
    "import torch as th\nf(th.device('cuda', 0))": "import torch as th\nf(th.device('mps'))",
    "x.to('cuda:0', non_blocking=True)": "x.to('mps', non_blocking=True)",
    "f(env_device='cuda', map_location='cuda')": "f(env_device='mps', map_location='mps')",
    "self.device = DEVICE = 'cuda'": "self.device = DEVICE = 'mps'",
    "device: str = args.device or 'cuda'": "device: str = args.device or 'mps'",
    "device = 'cuda' if args.gpu else 'cpu'": "device = 'mps' if args.gpu else 'cpu'",
    "def f(a, device='cuda', *, dev='cuda'): ...": "def f(a, device='mps', *, dev='mps'): ...",
    "f(x.cuda(0)).cuda(non_blocking=True)": "f(x.to('mps')).to('mps', non_blocking=True)",
    "torch.cuda.synchronize(d); torch.cuda.empty_cache()": "torch.mps.synchronize(); torch.mps.empty_cache()",
    "torch.cuda.manual_seed_all(seed)": "torch.mps.manual_seed(seed)",
}
UNCHANGED = [
    "print('cuda', 'is cuda here?')",
    "name = 'cuda'",
    "options = {'device': 'cuda'}",
    "if device == 'cuda':\n f()",
    "x.to('cuda:1'); x.cuda(1); torch.device('cuda', 1)",
    "d = 'cuda:1' if torch.cuda.device_count() > 1 else 'cpu'",
    f"size = 256 if {ASK} else 32",
    f"d = cfg.device if {ASK} else 'cpu'",
    f"if {ASK}:\n graph = torch.cuda.CUDAGraph()",
    f"if {ASK}:\n store = 'cpu'",
    "torch.autocast(device_type='cuda')",
    "cupy.cuda.synchronize()",
    "device = 'cpu'",
    "@decorate\nclass A:\n 'On cuda.'\n device: str\n def cuda(self, *, device): return",
]


def rewritten(source):
    tree, changes = rewrite(ast.parse(source))
    compile(tree, "program.py", "exec")
    return ast.unparse(tree), changes


@pytest.mark.parametrize("source", CHANGED)
def test_what_chooses_cuda_chooses_mps_and_is_listed(source):
    text, changes = rewritten(source)
    assert text == ast.unparse(ast.parse(CHANGED[source]))
    assert changes and all(change.after for change in changes)


@pytest.mark.parametrize("source", UNCHANGED)
def test_anything_else_stays(source):
    assert rewritten(source) == (ast.unparse(ast.parse(source)), [])


def test_a_branch_that_does_more_stays_and_is_named():
    source = f"x = 1\nif {ASK}:\n    device = 'cuda'\n    print(torch.cuda.get_device_name())"
    assert rewritten(source) == (source, [(2, f"if {ASK}", None, True)])


@pytest.mark.parametrize("seed", range(20))
def test_among_other_code_only_the_choices_change_and_each_line_keeps_its_number(seed):
    draw = random.Random(seed)
    module = draw.choice(sorted(Path(ast.__file__).parent.glob("[a-z]*.py"))).read_text(encoding="utf-8")
    others = [ast.unparse(each) for each in ast.parse(module).body[:40] if "__future__" not in ast.unparse(each)]
    pairs = draw.sample([*CHANGED.items(), *((each, each) for each in UNCHANGED)], 12) + [
        (each, each) for each in others
    ]
    draw.shuffle(pairs)
    nests = [draw.choice(["if ready:", "while waiting:", "with context:"]) for _ in pairs]
    before, after = (
        ast.parse("\n".join(f"{nest}\n{textwrap.indent(each, '  ')}" for nest, each in zip(nests, side, strict=True)))
        for side in zip(*pairs, strict=True)
    )
    dump = ast.dump(before, include_attributes=True)
    tree, changes = rewrite(before)
    assert ast.dump(before, include_attributes=True) == dump and ast.dump(tree) == ast.dump(after)
    lines = [[getattr(node, "lineno", 0) for node in ast.walk(each)] for each in (tree, after)]
    assert lines[0] == lines[1]
    for old, new in zip(before.body, after.body, strict=True):
        is_listed = any(old.lineno <= change.line <= old.end_lineno for change in changes)
        assert is_listed == (ast.dump(old) != ast.dump(new))
