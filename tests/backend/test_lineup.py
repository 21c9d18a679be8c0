"""Whose turn it is, with the test as the engine and as postprocessing."""

import itertools
import queue
import random

import pytest

from tests.backend.recorder import Recorder
from tokentide.backend.generation import lineup, window
from tokentide.backend.generation.calls import Call, PromptGeneration
from tokentide.backend.generation.lineup import Lineup
from tokentide.backend.generation.sender import Sender
from tokentide.backend.postprocess import Postprocessor
from tokentide.backend.wire.messages import Answer, Prompt, Returns, Seat, pack
from tokentide.request import Request
from tokentide.results import Response
from tokentide.text.vocabulary import Vocabulary


class Rig:
    def __init__(self):
        self.cancelled = set()
        self.lineup = Lineup(lambda call: None)
        self.sender = Sender(self.lineup, self.cancelled.add)
        self.keys = itertools.count(1)

    def call(self):
        return Call(next(self.keys), "", Recorder(queue.SimpleQueue()), direct=False)

    def start(self, channel=None, sequences=1, **returns):
        call = self.call()
        request = Request(prompt_ids=(1,), num_sequences=sequences)
        prompt = Prompt(request=request, returns=Returns(stream=True, token_ids=True, **returns))
        generation = PromptGeneration(call, prompt, None, None)
        call.generations, call.open_outboxes = [generation], sequences
        if channel:
            self.lineup.seat(call, Seat(channel=channel, stream_id=call.key), next(self.keys))
        return generation

    def make(self, generation, reason=None, token=5):
        for index in range(len(generation.sequences)):
            if outbox := generation.add(Response(0, [token], index, reason)):
                self.lineup.offer(outbox)

    def turn(self, report=True):
        """The chunks of the next response, or None if nothing may be sent."""
        if not (turn := self.lineup.take_turn(0)):
            return None
        _, chunk = turn
        if report:
            self.sender.progress(chunk.serial)
        return chunk.frame.chunks if chunk.frame else [*chunk.riders, chunk]


@pytest.mark.parametrize("channel", [None, "the bystander's"])
def test_first_and_last_chunks_and_answers_never_starve_a_running_stream(channel):
    rig = Rig()
    running = rig.start(channel)
    rig.make(running)
    rig.turn()
    for _ in range(20):
        for _ in range(8):
            rig.make(rig.start(sequences=16), "length")
            rig.sender.end(rig.call(), Answer(text=""))
        rig.make(running)
        chunks = [chunk for _ in range(3) for chunk in rig.turn()]
        assert [c.parts[0].token_ids for c in chunks if c.key == running.call.key] == [[5]]
        assert sum(bool(c.parts and c.parts[0].finish_reason) for c in chunks) >= 1


def test_in_a_crowd_first_chunks_open_the_way_and_each_brings_one_rider():
    rig = Rig()
    running = [rig.start() for _ in range(40)]
    for generation in running:
        rig.make(generation)
    assert [chunk.keep_open for [chunk] in iter(rig.turn, None)] == [True] * 24 + [False] * 16
    newcomers = [rig.start() for _ in range(10)]
    for generation in running + newcomers:
        rig.make(generation)
    keys = [[chunk.key for chunk in rig.turn()] for _ in newcomers]
    assert [turn[-1] for turn in keys] == [it.call.key for it in newcomers]
    assert [key for turn in keys for key in turn[:-1]] == [it.call.key for it in running[:24]]
    assert [len(turn) for turn in keys] == [2] * 9 + [16]


def test_frames_are_bounded_and_wait_for_postprocessing():
    rig = Rig()
    streams = [rig.start("one", sequences=100) for _ in range(30)]
    while rig.turn():
        pass
    for generation in streams:
        rig.make(generation)
    assert [len(frame) for frame in iter(lambda: rig.turn(report=False), None)] == [512] * 4


@pytest.mark.parametrize("channel", [None, "one"])
def test_an_interval_holds_back_all_but_the_first_and_the_last_tokens(channel):
    rig, chunks = Rig(), []
    stream = rig.start(channel, stream_interval=4)
    for token in range(11):
        rig.make(stream, "length" if token == 10 else None, token)
        chunks += [chunk.parts[0].token_ids for chunk in rig.turn() or ()]
    assert chunks == [[0], [1, 2, 3, 4], [5, 6, 7, 8], [9, 10]]


def test_a_channel_thins_out_until_it_is_renewed(monkeypatch):
    monkeypatch.setattr(lineup, "_UNSPACED_CHUNKS", 3)
    monkeypatch.setattr(lineup, "_SPACING_PER_CHUNK_S", 1e9)
    rig = Rig()
    stream = rig.start("one")

    def step():
        rig.make(stream)
        chunks = [chunk for turn in iter(rig.turn, None) for chunk in turn]
        return sum(len(part.token_ids) for chunk in chunks for part in chunk.parts)

    assert [step() for _ in range(5)] == [1, 1, 1, 0, 0]
    rig.sender.renew(Seat(channel="one", stream_id=stream.call.key + 1), rig.call())
    assert step() == 0
    rig.sender.renew(Seat(channel="one", stream_id=stream.call.key), rig.call())
    assert step() == 4


@pytest.mark.parametrize("seed", range(3))
def test_riders_arrive_once_and_in_order_whichever_chunks_triton_drops(settings, seed, monkeypatch):
    monkeypatch.setattr(window, "_MARKER_AFTER_S", 0)
    rig, dice, steps, dropped = Rig(), random.Random(seed), [], set()
    postprocessor = Postprocessor(Vocabulary.load(settings), lambda pid: rig.sender)
    streams, tokens = [rig.start() for _ in range(60)], list(range(300, 320))
    begins = {it: dice.choice([0, 0, 3, 7]) for it in streams}
    leavers = {it.call.key: begins[it] + dice.randrange(20) for it in dice.sample(streams, 15)}
    for engine_step in range(7 + len(tokens)):
        for generation in streams:
            if (token := tokens[0] + engine_step - begins[generation]) in tokens:
                rig.make(generation, "length" if token == tokens[-1] else None, token)
        while True:
            if turn := rig.lineup.take_turn(0):
                call, chunk = turn
                if engine_step >= leavers.get(call.key, 1000):
                    dropped.add(call.key)
                else:
                    steps.append(step := Recorder(call.reply.sent))
                    postprocessor.handle(pack(chunk), "", step)
            elif marker := rig.sender.due_marker():
                postprocessor.handle(pack(marker), "", Recorder())
            else:
                break
    assert rig.cancelled == dropped == leavers.keys()
    assert all(step.ended for step in steps)
    assert len(steps) < len(streams) * len(tokens) / 3
    for call in (it.call for it in streams if it.call.key not in leavers):
        sent = [call.reply.take() for _ in range(call.reply.sent.qsize())]
        assert [it["output_ids"].item() for it in sent if it] == tokens
