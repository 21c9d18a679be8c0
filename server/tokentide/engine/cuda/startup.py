"""Readies a GPU: compiles every kernel, and measures how much memory the cache may have."""

import gc

import numpy as np
import torch

from tokentide.engine.cuda import far_keys
from tokentide.engine.cuda.draw import mask
from tokentide.engine.cuda.work import FAR_STEP
from tokentide.engine.kv_cache import copy_blocks
from tokentide.engine.lora.pool import NO_ADAPTER
from tokentide.engine.runner import Runner
from tokentide.engine.sampling.logit_edits import BatchEdits, LogitEditor
from tokentide.engine.sampling.sampler import ROWS_AT_ONCE, Sampler, SamplingState, filters_of
from tokentide.engine.scheduling.batch import Batch, Span
from tokentide.engine.scheduling.shared_prompt import Tokens
from tokentide.request import Sampling, TokenIds
from tokentide.settings.fields import Placement

# For CUDA's own context, and for graphs, library workspaces and lazily loaded kernels.
_CONTEXT_BYTES = 1 << 30
_MARGIN_BYTES = 1 << 30


class _HeaviestEditor(LogitEditor):
    def __init__(self, vocab_size: int) -> None:
        self._tokens = np.arange(min(4096, vocab_size))

    def add_edits(self, edits: BatchEdits, row: int, tokens: Tokens, drafts: TokenIds) -> None:
        for entries in (edits.biases, edits.divisors):
            entries.add(row, self._tokens, 1.0)


def rehearse(runner: Runner, sampler: Sampler, max_num_tokens: int) -> int:
    """Run the largest step, and each kind of draw. Returns the bytes that a step can need."""
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    zeros = np.zeros(max_num_tokens, np.int32)
    spans = [Span(row, 1, 0, 0) for row in range(1, max_num_tokens)]
    largest = Batch(zeros, zeros, zeros, 1, spans, np.arange(len(zeros), dtype=np.int32))
    if runner.adapters:
        runner.run_adapted(runner.loader.load(largest), runner.adapters.deltas(zeros + NO_ADAPTER))
    hidden = runner.forward(largest)

    _rehearse_far_keys(runner, max_num_tokens)
    copy_blocks(runner.cache.memory, runner.cache.memory, [(0, 0)])

    editor = _HeaviestEditor(runner.model.vocab_size)
    for filters in (None, filters_of(Sampling(temperature=1, top_p=0.9))):
        heaviest = SamplingState(
            [0], filters, editor=editor, logprobs=True, top_logprobs=5, candidates=8
        )
        for state in (SamplingState([0], filters), heaviest):
            for rows in {1, min(len(hidden), ROWS_AT_ONCE)}:
                sampler.launch(hidden[:rows], [state] * rows, [])
    sampler.launch(hidden[:1], [], [0], alternatives=5)
    logits = runner.model.logits(hidden[:1])
    first_row = logits.new_zeros(1, dtype=torch.int64)
    for each in (logits, logits.float()):
        mask(each, first_row, torch.zeros_like(logits, dtype=torch.int32))
    torch.cuda.synchronize()
    return torch.cuda.max_memory_allocated() - before


def _rehearse_far_keys(runner: Runner, max_num_tokens: int) -> None:
    """Planning their attention takes a second or so, which running streams should not wait for."""
    start = min(far_keys.LONGEST_REHEARSAL, runner.cache.max_seq_len - max_num_tokens)
    start -= start % FAR_STEP
    if start > 0:
        zeros = np.zeros(max_num_tokens, np.int32)
        runner.forward(Batch(zeros, zeros, zeros, 0, [Span(0, len(zeros), 0, start)], zeros[:1]))


def cache_bytes(step_bytes: int, fraction: float, placement: Placement) -> int:
    gc.collect()
    torch.cuda.empty_cache()
    left, total = torch.cuda.mem_get_info()
    if placement.device_share < 1:
        # The others may be loading right now, so what is free says little.
        share = int(total * placement.device_share)
        left = min(left, share - torch.cuda.memory_reserved() - _CONTEXT_BYTES)
    # Half as much again, since the allocator's free pieces seldom fit exactly.
    return min(int(left * fraction), left - step_bytes * 3 // 2 - _MARGIN_BYTES)
