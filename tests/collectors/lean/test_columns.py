import gc
import weakref

import pytest
from kit import acting, collecting, ready
from lean_kit import Drift, on_both_paths

from mps_transforms._collectors.lean import loop


@pytest.mark.parametrize("held", [1, 1000])
@pytest.mark.parametrize("envs", [None, 3])
def test_a_batch_that_is_stored_in_parts_is_the_same(held, envs, monkeypatch):
    monkeypatch.setattr(loop, "MAX_PENDING_BYTES", held)
    edits_its_input = acting(lambda x: x.mul_(0.5)[..., :2].clone())
    on_both_paths(lambda: (ready(lambda: Drift(sees="dict"), num_envs=envs), edits_its_input), init_random_frames=1)


def test_a_batch_that_the_user_has_dropped_is_gone_before_the_next_is_delivered(request):
    gc.disable()  # A reference cycle must not pass by luck.
    request.addfinalizer(gc.enable)
    earlier, alive = [], []

    def postproc(batch):
        alive.extend(reference() is not None for reference in earlier)
        earlier.append(weakref.ref(batch["observation"]))
        return batch

    with collecting(ready(Drift()), postproc=postproc, lean=True) as collector:
        earlier.clear(), alive.clear()
        collector.next()
        collector.next()
    assert alive == [False]
