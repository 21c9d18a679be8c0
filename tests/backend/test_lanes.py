import os
import random
import threading
from functools import partial
from queue import SimpleQueue
from types import SimpleNamespace
from unittest.mock import Mock

import psutil
import pytest

from tokentide.backend import shared_core
from tokentide.backend.lanes import Lanes


def test_each_keys_work_stays_in_order_whichever_thread_does_it():
    lanes, rng, done = Lanes(), random.Random(0), {key: [] for key in range(5)}
    work = [(index % 5, partial(done[index % 5].append, index)) for index in range(5000)]
    while work:
        size = rng.choice([1, 1, 1, 2, 16])
        lanes.run(work[:size], more_follow=rng.random() < 0.2)
        del work[:size]
    lanes.close()
    assert done == {key: list(range(key, 5000, 5)) for key in range(5)}


def test_work_that_waits_holds_up_only_its_own_lane():
    lanes, release, other_ran, order = Lanes(), threading.Event(), threading.Event(), []
    lanes.run([(0, lambda: (release.wait(60), order.append("first")))], more_follow=True)
    lanes.run([(0, lambda: order.append("second"))], more_follow=False)
    lanes.run([(1, other_ran.set)], more_follow=True)
    assert other_ran.wait(60)
    release.set()
    lanes.close()
    assert order == ["first", "second"]


def cores_of_lanes(lanes, more_follow):
    """Those that the calling thread, then two lanes, may run on."""
    seen = SimpleQueue()
    lanes.run([(key, lambda: seen.put(os.sched_getaffinity(0))) for key in range(2)], more_follow)
    return [os.sched_getaffinity(0), seen.get(timeout=60), seen.get(timeout=60)]


def test_busy_lanes_share_one_core_for_a_while(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 0.0)
    monkeypatch.setattr(shared_core, "time", clock)
    allowed, lanes = os.sched_getaffinity(0), Lanes()
    assert cores_of_lanes(lanes, more_follow=False) == [allowed] * 3
    own, *others = cores_of_lanes(lanes, more_follow=True)
    assert len(own) == 1
    assert own <= allowed
    assert others == [own] * 2
    clock.monotonic = lambda: 1.0
    assert cores_of_lanes(lanes, more_follow=True) == [allowed] * 3
    assert len(cores_of_lanes(lanes, more_follow=True)[0]) == 1
    lanes.close()
    assert os.sched_getaffinity(0) == allowed


@pytest.mark.parametrize(
    ("call", "error"),
    [("os.sched_setaffinity", PermissionError()), ("psutil.Process", psutil.NoSuchProcess(1))],
)
def test_lanes_work_where_a_thread_may_not_choose_its_core(monkeypatch, call, error):
    monkeypatch.setattr(call, Mock(side_effect=error))
    lanes = Lanes()
    assert cores_of_lanes(lanes, more_follow=True) == [os.sched_getaffinity(0)] * 3
    lanes.close()
