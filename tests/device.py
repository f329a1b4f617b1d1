"""The device under test: `mps`, or what MPS_TRANSFORMS_TEST_DEVICE names (`cuda` or `cpu`).

Where PyTorch has no MPS backend, importing this module installs the software one, here and in child processes.
"""

import contextlib
import os
import sys
from pathlib import Path

import softmps
import torch

NAME = os.environ.get("MPS_TRANSFORMS_TEST_DEVICE", "mps")
SOFTWARE = NAME == "mps" and sys.platform != "darwin"
COUNTERS = SOFTWARE and not softmps.REHEARSAL
# A fork starts in a moment, but on macOS it isn't safe once Metal has started (pytorch#178037).
START_METHOD = "spawn" if sys.platform == "darwin" or softmps.REHEARSAL else "fork"

if SOFTWARE:
    tests = Path(__file__).parent
    inherited = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    paths = dict.fromkeys([str(tests / "softmps" / "startup"), str(tests), *filter(None, inherited)])
    os.environ.update(PYTHONPATH=os.pathsep.join(paths), CUDA_VISIBLE_DEVICES="")
    softmps.install()

DEVICE = torch.zeros(1, device=NAME).device  # A missing device fails the run here.
CPU = torch.device("cpu")


@contextlib.contextmanager
def traffic():
    """Yield a dict that holds, after the block, its `waits`, `uploads`, `downloads`, `bytes_up` and `bytes_down`."""
    if COUNTERS:
        with softmps.traffic() as spent:
            yield spent
        return
    from mps_transforms import watch_transfers

    spent = {}
    with watch_transfers() as seen:
        yield spent
    spent.update({name: getattr(seen, name) for name in ("waits", "uploads", "downloads", "bytes_up", "bytes_down")})
