import random
import threading
from functools import partial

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
