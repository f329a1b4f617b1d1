"""Letting processes take short turns, so that all meet the same machine. Its speed can change within a second."""

import os
import signal
import time

TURN = 0.05  # Seconds: long enough to refill the processor's caches many times over.


def take_turns(running):
    """Run the processes whose ids `running()` returns one at a time, until it returns none."""
    seen = set(running())
    try:
        for pid in seen:
            os.kill(pid, signal.SIGSTOP)
        while pids := running():
            for pid in pids:
                os.kill(pid, signal.SIGCONT)
                time.sleep(TURN)
                os.kill(pid, signal.SIGSTOP)
    finally:
        for pid in seen:  # None has been reaped, so the ids are still theirs.
            os.kill(pid, signal.SIGCONT)
