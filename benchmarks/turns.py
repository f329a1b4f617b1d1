"""Letting processes take short turns, so that all meet the same machine. Its speed can change within a second."""

import collections
import contextlib
import signal
import time

import psutil

TURN = 0.05  # Seconds: long enough to refill the processor's caches many times over.


def take_turns(running, turn=TURN, seconds=None):
    """Run the processes whose ids `running()` returns one at a time, until it returns none.

    Return a `Counter` of each one's seconds. Pass your own as `seconds` to read it while the processes run.
    """
    if seconds is None:
        seconds = collections.Counter()
    families = {pid: family_of(pid) for pid in running()}
    try:
        for family in families.values():
            send(family, signal.SIGSTOP)
        while pids := running():
            for pid in pids:
                send(families[pid], signal.SIGCONT)
                start = time.perf_counter()
                time.sleep(turn)
                families[pid] = family_of(pid)
                send(families[pid], signal.SIGSTOP)
                seconds[pid] += time.perf_counter() - start
    finally:
        for family in families.values():
            send(family, signal.SIGCONT)
    return seconds


def family_of(pid):
    return [process := psutil.Process(pid), *process.children(recursive=True)]


def send(family, number):
    for process in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)
