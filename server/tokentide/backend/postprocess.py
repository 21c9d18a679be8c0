"""The last stage: turns a chunk of token ids into text. It keeps no text of a request."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokentide.backend.control import Feedback
from tokentide.backend.lanes import Lanes
from tokentide.backend.receipts import Receipts
from tokentide.backend.riders import OpenSteps
from tokentide.backend.wire import frames
from tokentide.backend.wire.error_text import WANTS_DATA, error_text
from tokentide.backend.wire.messages import (
    Answer,
    ChunkMessage,
    Failure,
    Joined,
    Part,
    Reply,
    fail_quietly,
    unpack_chunk,
)
from tokentide.backend.wire.outputs import lengths, numeric_outputs, padded, strings
from tokentide.backend.wire.tensors import Tensors
from tokentide.errors import TokentideError
from tokentide.text.detokenizer import Detokenizer
from tokentide.text.vocabulary import Vocabulary

logger = logging.getLogger(__name__)


class Postprocessor:
    def __init__(
        self,
        vocabulary: Vocabulary,
        feedback: Callable[[int], Feedback],
        lanes: Lanes | None = None,
    ) -> None:
        """`feedback` finds the generating stage by its process id."""
        self._vocabulary = vocabulary
        self._receipts = functools.lru_cache(16)(lambda pid: Receipts(feedback(pid)))
        self._lanes = lanes
        self._open_steps = OpenSteps()

    def handle(self, inputs: Tensors, request_id: str, reply: Reply) -> None:
        chunk = unpack_chunk(inputs)
        due: list[tuple[ChunkMessage, Reply]] = []
        if chunk.serial:
            receipts = self._receipts(chunk.source_pid)
            due += self._open_steps.new_riders(chunk)
            for rider, _ in due:
                receipts.note(rider)
            receipts.note(chunk)
            if chunk.keep_open:
                self._open_steps.keep(chunk, reply)
        self._run([*due, (chunk, reply)], chunk.more_follow)

    def close(self) -> None:
        if self._lanes:
            self._lanes.close()

    def _run(self, due: list[tuple[ChunkMessage, Reply]], more_follow: bool) -> None:
        if self._lanes:
            work = ((it.key, functools.partial(self._answer, it, reply)) for it, reply in due)
            self._lanes.run(work, more_follow)
        else:
            for chunk, reply in due:
                self._answer(chunk, reply)

    def _answer(self, chunk: ChunkMessage, reply: Reply) -> None:
        try:
            # In an ensemble, only the steps that begin after a cancel learn of it.
            if chunk.check_cancel and reply.is_cancelled():
                self._receipts(chunk.source_pid).feedback.cancel(chunk.key)
            if chunk.parts:
                reply.send(self._outputs(chunk), not chunk.keep_open)
            elif chunk.frame:
                entries = [self._entry(each, chunk.source_pid) for each in chunk.frame.chunks]
                reply.send(frames.frame_outputs(chunk.frame, entries), True)
            elif isinstance(chunk.ending, Joined):
                reply.send(frames.joined_outputs(chunk.ending.channel_id), True)
            elif isinstance(chunk.ending, Answer):
                reply.send({"text_output": strings([chunk.ending.text])}, True)
            elif isinstance(chunk.ending, Failure):
                reply.fail(chunk.ending.to_error())
            else:
                reply.send(None, True)
        except Exception as error:
            fail_quietly(reply, error)

    def _entry(self, chunk: ChunkMessage, source_pid: int) -> object:
        """A fault ends this chunk's stream, and no other of its channel."""
        try:
            if frames.is_plain(chunk):
                part = chunk.parts[0]
                detokenizer = Detokenizer(
                    self._vocabulary, chunk.returns.skip_special, part.context
                )
                return frames.plain_entry(chunk, detokenizer.add(part.token_ids))
            if not isinstance(chunk.ending, Failure):
                return frames.outputs_entry(chunk, self._outputs(chunk))
            error = chunk.ending.to_error()
        except Exception as fault:
            logger.exception("a chunk could not be handled")
            self._receipts(source_pid).feedback.cancel(chunk.key)
            error = TokentideError(f"a chunk was lost to {type(fault).__name__}")
        return frames.error_entry(chunk, error_text(error, WANTS_DATA))

    def _outputs(self, chunk: ChunkMessage) -> Tensors:
        returns, parts = chunk.returns, chunk.parts
        outputs = numeric_outputs(chunk)
        echo = ""
        if returns.echo:
            echo = Detokenizer(self._vocabulary, returns.skip_special).add(chunk.prompt_ids)
        texts = [self._texts(chunk, part) for part in parts]
        outputs["text_output"] = strings([echo + "".join(pieces) for pieces in texts])
        ids = [part.token_ids for part in parts]
        if returns.token_ids:
            outputs["output_ids"] = np.array(padded(ids, -1), np.int32)
        if chunk.is_beams:
            outputs["sequence_length"] = lengths(ids)
        if returns.token_texts:
            outputs |= self._token_details(parts, texts)
            outputs |= self._split_characters("token_hex", np.array(padded(ids, -1), np.int32))
        if returns.token_texts or any(part.stop_text for part in parts):
            outputs |= self._stop_details(parts)
        if chunk.top_count:
            outputs["top_token_texts"] = self._each_alone(outputs["top_token_ids"])
            outputs |= self._split_characters("top_token_hex", outputs["top_token_ids"])
        if chunk.prompt_logprobs is not None:
            pieces = Detokenizer(self._vocabulary, skip_special=False).add_each(chunk.prompt_ids)
            outputs["prompt_token_texts"] = strings(pieces).reshape(1, -1)
        if chunk.prompt_top_logprobs is not None:
            outputs["prompt_top_token_texts"] = self._each_alone(outputs["prompt_top_token_ids"])
        return outputs

    def _each_alone(self, token_ids: NDArray[Any]) -> NDArray[Any]:
        """The text of each token, in the same shape."""
        texts = list(map(self._vocabulary.token_text, token_ids.ravel().tolist()))
        return strings(texts).reshape(token_ids.shape)

    def _split_characters(self, name: str, token_ids: NDArray[Any]) -> Tensors:
        """In hexadecimal, since Triton's JSON routes can send only whole characters."""
        parts = list(map(self._vocabulary.broken_piece, token_ids.ravel().tolist()))
        if not any(parts):
            return {}
        return {name: strings([part.hex() for part in parts]).reshape(token_ids.shape)}

    def _texts(self, chunk: ChunkMessage, part: Part) -> list[str]:
        """The part's text: in one piece, or if asked in one for each token."""
        detokenizer = Detokenizer(self._vocabulary, chunk.returns.skip_special, part.context)
        if chunk.returns.token_texts and part.token_ids:
            texts = detokenizer.add_each(part.token_ids)
        else:
            texts = [detokenizer.add(part.token_ids)]
        if part.finish_reason and not part.stop_text:
            texts[-1] += detokenizer.flush()
        excess, index = part.cut_chars, len(texts)
        while excess > 0 and index:
            index -= 1
            text = texts[index]
            texts[index] = text[: max(len(text) - excess, 0)]
            excess -= len(text)
        return texts

    def _token_details(self, parts: list[Part], texts: list[list[str]]) -> Tensors:
        vocabulary = self._vocabulary
        encoded = [
            [text.encode() for text in pieces[: len(part.token_ids)]]
            for part, pieces in zip(parts, texts, strict=True)
        ]
        special = [[token in vocabulary.special_ids for token in part.token_ids] for part in parts]
        return {
            "token_texts": np.array(padded(encoded, b""), object),
            "token_is_special": np.array(padded(special, False), bool),
        }

    def _stop_details(self, parts: list[Part]) -> Tensors:
        outputs: Tensors = {}
        if any(part.finish_reason == "stop" for part in parts):
            end_ids = [-1 if part.end_id is None else part.end_id for part in parts]
            outputs["end_token_id"] = np.array([end_ids], np.int32)
            outputs["stop_text"] = strings(
                [
                    part.stop_text or self._vocabulary.token_text(end_id)
                    for part, end_id in zip(parts, end_ids, strict=True)
                ]
            )
            if any(part.end_logprob is not None for part in parts):
                outputs["end_log_prob"] = np.array([[p.end_logprob or 0 for p in parts]], "f4")
        return outputs
