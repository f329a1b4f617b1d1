import gc
import multiprocessing
import os
import signal
import subprocess
import sys

import pytest
import softmps
import torch
from device import COUNTERS, NAME, SOFTWARE, START_METHOD

os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime reports its use to Microsoft by default.
os.environ.setdefault("OMP_NUM_THREADS", "1")
torch.set_num_threads(1)
multiprocessing.set_start_method("spawn", force=True)  # The macOS default.
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores Ctrl-C, and so would its children.


def pytest_configure(config):
    config.addinivalue_line("markers", "only_on(*devices): the test is about these devices' own rules")
    config.addinivalue_line("markers", "software_device: the test needs that device's counters or exact arithmetic")
    config.addinivalue_line("markers", "forks: the test is about a fork, which isn't safe on macOS")
    config.addinivalue_line("markers", "hands_over_the_device: a second thread uses it while the first one waits")
    config.addinivalue_line("markers", "processes: the test starts a process, so `make quick` leaves it out")


def pytest_report_header():
    return f"device: {NAME}{' (software)' if SOFTWARE else ''}, torch {torch.__version__}"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Leave out the tests of what this device or system doesn't have. On the software device all run."""
    for item in items:
        if "start_method" in item.fixturenames or item.get_closest_marker("xdist_group"):
            item.add_marker("processes")
    if NAME != "mps":
        items[:] = [item for item in items if all(NAME in mark.args for mark in item.iter_markers("only_on"))]
    if not COUNTERS:
        items[:] = [item for item in items if not item.get_closest_marker("software_device")]
    if START_METHOD != "fork":
        items[:] = [item for item in items if not item.get_closest_marker("forks")]


def pytest_collection_finish():
    gc.freeze()  # The garbage collector needn't walk all that has been imported.


@pytest.fixture(autouse=True)
def device_rules(request):
    """Fail any test that races an upload, frees its source early or uses the device from a second thread."""
    torch.manual_seed(0)
    if not COUNTERS:
        yield
        return
    with softmps.traffic() as spent:
        yield
        gc.collect(1)
        torch.mps.synchronize()
    if request.node.get_closest_marker("hands_over_the_device"):
        del spent["off_thread"]
    assert {name: spent[name] for name in ("races", "orphans", "off_thread") if spent.get(name)} == {}


@pytest.fixture(autouse=True)
def no_unmarked_process(request, monkeypatch):
    """Keep `make quick` true to its word. A library's look-ups, such as `ldconfig`, are no programs of ours."""

    def refuse(*arguments):
        pytest.fail("This test starts a process. Mark it `processes`.")

    def start(self, command, *arguments, popen=subprocess.Popen.__init__, **options):
        return refuse() if sys.prefix in str(command) else popen(self, command, *arguments, **options)

    if request.config.option.markexpr == "not processes":
        monkeypatch.setattr(multiprocessing.process.BaseProcess, "start", refuse)
        monkeypatch.setattr(subprocess.Popen, "__init__", start)


@pytest.fixture
def start_method(request):
    """The quickest safe way to start a worker, unless the test names another. No worker may outlive the test."""
    multiprocessing.set_start_method(getattr(request, "param", START_METHOD), force=True)
    yield
    multiprocessing.set_start_method("spawn", force=True)
    assert not multiprocessing.active_children()


@pytest.fixture(autouse=True)
def ray_without_the_device(request, monkeypatch):
    """Ray's processes stand for other machines. Loading the software device in each would also time its start out."""
    if request.node.get_closest_marker("xdist_group") and SOFTWARE:
        paths = [path for path in os.environ["PYTHONPATH"].split(os.pathsep) if not path.endswith("startup")]
        monkeypatch.setenv("PYTHONPATH", os.pathsep.join(paths))
