"""Divides a batch into items for the kernels that use the cache.

Kernels take their items from lists on the device, and an empty entry does nothing. So one recorded
launch serves every batch up to its size.
"""

from typing import NamedTuple

import numpy as np

from tokentide.engine.scheduling.batch import Batch, Ints

# A context is cut into parts only while there are too few to fill the GPU.
TARGET_PARTS = 64
MAX_PARTS = 32
_MIN_PAGES_PER_PART = 4

ITEM_FIELDS = 8
"""A decode's are its row, slot and position, which part it is, and of how many.

A prefill's are its first row, slot and first position, its tokens, those of its whole chunk, those
of the chunk that come before it, and how many of its keys are far.
"""

FAR_ROWS = 8192
FAR_STEP = 8192
"""Far keys come in multiples of this."""


class FarRun(NamedTuple):
    """Nearly `FAR_ROWS` rows of one prompt, all of which see its first `num_keys` keys."""

    first_row: int
    num_rows: int
    slot: int
    num_keys: int
    adjoins: bool
    """The rows' own keys come right after those, and count as far too."""


class Capacity(NamedTuple):
    """The sizes of a step's lists. What a batch leaves unused is padding."""

    rows: int
    decode_items: int
    prefill_items: int

    def sections(self) -> list[int]:
        # Each starts on 16 bytes, or Triton would compile the kernels again for other alignments.
        rows = -(-self.rows // 4) * 4
        return [*[rows] * 4, self.decode_items * ITEM_FIELDS, self.prefill_items * ITEM_FIELDS]


class Work:
    def __init__(self, batch: Batch, page: int, item_tokens: int) -> None:
        self._batch = batch
        self._decodes = _decode_items(batch, page)
        self._prefills = _prefill_items(batch, item_tokens)
        self.far_runs = _far_runs(batch, FAR_ROWS // item_tokens * item_tokens)
        for run in self.far_runs:
            offsets = self._prefills[:, 0] - run.first_row
            far_keys = run.num_keys + FAR_STEP * run.adjoins
            self._prefills[(offsets >= 0) & (offsets < run.num_rows), 6] = far_keys
        self.size = Capacity(batch.num_rows, len(self._decodes), len(self._prefills))

    def prefills_of_outputs(self) -> Ints | None:
        """The prefill items that hold an output row. None if a prompt's scores need many."""
        batch, (first_rows, _, _, lengths) = self._batch, self._prefills.T[:4]
        if len(batch.output_rows) > batch.num_decodes + len(batch.spans):
            return None
        before, through = np.sort(batch.output_rows).searchsorted(
            [first_rows, first_rows + lengths]
        )
        items: Ints = self._prefills[through > before]
        return items

    def pack(self, capacity: Capacity) -> Ints:
        """Everything in one array, for one copy to the device."""
        batch, sections = self._batch, capacity.sections()
        packed = np.zeros(sum(sections), np.int32)
        packed[: sections[0]] = -1  # The slot of a padding row.
        rotary_rows = batch.positions if batch.rotary_rows is None else batch.rotary_rows
        by_row = (batch.slots, batch.token_ids, batch.positions, rotary_rows)
        start = 0
        for part, size in zip((*by_row, self._decodes, self._prefills), sections, strict=True):
            packed[start : start + part.size] = part.ravel()
            start += size
        return packed


def _decode_items(batch: Batch, page: int) -> Ints:
    """At most `num_decodes + TARGET_PARTS` items, of about equal length."""
    positions = batch.positions[: batch.num_decodes]
    num_pages = positions // page + 1
    fair_share = max(_MIN_PAGES_PER_PART, -(-int(num_pages.sum()) // TARGET_PARTS))
    num_parts = np.minimum(-(-num_pages // fair_share), MAX_PARTS)
    rows = np.repeat(np.arange(batch.num_decodes), num_parts)
    parts = np.arange(len(rows)) - (np.cumsum(num_parts) - num_parts)[rows]
    items = np.zeros((len(rows), ITEM_FIELDS), np.int32)
    items.T[:5] = rows, batch.slots[rows], positions[rows], parts, num_parts[rows]
    return items


def _far_runs(batch: Batch, most_rows: int) -> list[FarRun]:
    runs = []
    for row, num_rows, slot, position in batch.spans:
        for at in range(0, num_rows - FAR_ROWS * 3 // 4, most_rows):
            steps, near = divmod(position + at, FAR_STEP)
            if steps:
                rows = min(most_rows, num_rows - at)
                runs.append(FarRun(row + at, rows, slot, steps * FAR_STEP, adjoins=not near))
    return runs


def _prefill_items(batch: Batch, item_tokens: int) -> Ints:
    tiles = [
        (row + at, slot, position + at, min(item_tokens, num_rows - at), num_rows, at)
        for row, num_rows, slot, position in batch.spans
        for at in range(0, num_rows, item_tokens)
    ]
    tiles.sort(key=lambda tile: -tile[2])  # Longest first, so that none is left running alone.
    items = np.zeros((len(tiles), ITEM_FIELDS), np.int32)
    items[:, :6] = np.array(tiles, np.int32).reshape(-1, 6)
    return items
