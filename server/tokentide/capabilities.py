"""What an executor can serve, and the check of a request against that."""

from collections.abc import Iterable, Iterator
from enum import Enum
from itertools import chain

from msgspec import Struct

from tokentide.errors import InvalidRequestError, out_of_range
from tokentide.request import Request


class Feature(str, Enum):
    """An optional part of a request. The value is the name that clients know it by."""

    SEED = "seed"
    MIN_P = "min_p"
    MIN_TOKENS = "min_tokens"
    REPETITION_PENALTY = "repetition_penalty"
    PRESENCE_PENALTY = "presence_penalty"
    FREQUENCY_PENALTY = "frequency_penalty"
    LOGIT_BIAS = "logit_bias"
    STOP_SEQUENCES = "stop_words_list"
    BAD_WORDS = "bad_words"
    SEQUENCES = "num_return_sequences"
    BEAMS = "beam_width"
    GUIDE = "guided_decoding_guide"
    LOGPROBS = "return_log_probs"
    TOP_LOGPROBS = "top_log_probs"
    PROMPT_LOGPROBS = "return_prompt_log_probs"
    TIMEOUT = "timeout_ms"
    HANDOFF = "disaggregated serving"


def features_used(request: Request) -> Iterator[Feature]:
    sampling = request.sampling
    uses = {
        Feature.SEED: sampling.seed is not None and not sampling.greedy,
        Feature.MIN_P: sampling.min_p and not sampling.greedy,
        Feature.MIN_TOKENS: request.min_tokens,
        Feature.REPETITION_PENALTY: sampling.repetition_penalty != 1,
        Feature.PRESENCE_PENALTY: sampling.presence_penalty,
        Feature.FREQUENCY_PENALTY: sampling.frequency_penalty,
        Feature.LOGIT_BIAS: sampling.logit_bias,
        Feature.STOP_SEQUENCES: request.stop_sequences,
        Feature.BAD_WORDS: request.bad_sequences,
        Feature.SEQUENCES: request.num_sequences > 1 and request.beam_width == 1,
        Feature.BEAMS: request.beam_width > 1,
        Feature.GUIDE: request.guide,
        Feature.LOGPROBS: request.logprobs,
        Feature.TOP_LOGPROBS: request.top_logprobs,
        Feature.PROMPT_LOGPROBS: request.prompt_logprobs,
        Feature.TIMEOUT: request.timeout_s,
        Feature.HANDOFF: request.context_only or request.handoff,
    }
    return (feature for feature, used in uses.items() if used)


class ExecutorInfo(Struct, frozen=True, kw_only=True):
    name: str
    """For people, as in "built-in engine on cuda"."""
    vocab_size: int
    max_seq_len: int
    """Prompt and reply together, in tokens."""
    max_prompt_len: int
    max_beam_width: int = 1
    features: frozenset[Feature] = frozenset()
    kv_layout: str = ""
    """The model and its cache format. Executors can hand over only where these are equal."""

    def token_limit(self, request: Request) -> int:
        """The most tokens that a sequence of this request may produce."""
        return request.max_tokens or self.max_seq_len - len(request.prompt_ids)

    def check(self, request: Request) -> None:
        """Raise `InvalidRequestError` unless every part of the request can be honoured."""
        self._check_lengths(request)
        for feature in features_used(request):
            if feature not in self.features:
                raise InvalidRequestError(f"{feature.value} is not supported by the {self.name}")
        if request.beam_width > self.max_beam_width:
            raise out_of_range("beam_width", f"at most {self.max_beam_width}", request.beam_width)
        if request.top_logprobs > self.vocab_size:
            raise out_of_range("top_log_probs", f"at most {self.vocab_size}", request.top_logprobs)
        self._check_ids("input_ids", request.prompt_ids)
        self._check_ids("end_id and stop_token_ids", request.end_ids)
        self._check_ids("stop_words_list", chain.from_iterable(request.stop_sequences))
        self._check_ids("bad_words_list", chain.from_iterable(request.bad_sequences))
        self._check_ids("logit_bias", (token for token, _ in request.sampling.logit_bias))

    def _check_lengths(self, request: Request) -> None:
        prompt_len = len(request.prompt_ids)
        if prompt_len > self.max_prompt_len:
            raise InvalidRequestError(
                f"the prompt (text_input) must be at most {self.max_prompt_len} tokens "
                f"(the context is {self.max_seq_len}), got {prompt_len}"
            )
        room = self.max_seq_len - prompt_len
        token_limit = self.token_limit(request)
        if token_limit > room:
            limit = f"at most {room} (context {self.max_seq_len}, prompt {prompt_len} tokens)"
            raise out_of_range("max_tokens", limit, token_limit)
        if request.min_tokens > token_limit:
            limit = f"at most max_tokens ({token_limit})"
            raise out_of_range("min_tokens", limit, request.min_tokens)

    def _check_ids(self, field: str, token_ids: Iterable[int]) -> None:
        ids = tuple(token_ids)
        for token in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= token < self.vocab_size:
                raise out_of_range(field, f"token ids from 0 to {self.vocab_size - 1}", token)
