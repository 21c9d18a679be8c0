"""Each kind of model against transformers, and clear refusals for the rest."""

import json
import shutil

import pytest
import torch

from tests.contract.suite import prompt, reply_logprobs
from tests.engine.architectures import FUSED, GENERIC
from tests.engine.direct import direct
from tests.support.models import reference_ids, reference_logprobs, tiny_model
from tokentide.engine.cpu import CpuKernels
from tokentide.engine.models import load_model
from tokentide.engine.models.llama import Llama
from tokentide.errors import SetupError
from tokentide.request import Request
from tokentide.settings import Settings


def small_model(model_type, **config):
    return tiny_model(model_type, None, vocab_size=10_000, **config)


def load(folder):
    return load_model(folder, Settings(model=str(folder)), CpuKernels())


@pytest.mark.parametrize("name", [*FUSED, *GENERIC])
def test_replies_and_logprobs_are_transformers(name):
    model_type, config = (FUSED | GENERIC)[name]
    model = small_model(model_type, **config)
    assert isinstance(load(model), Llama) == (name in FUSED)
    requests = [
        Request(prompt_ids=prompt(n, length), max_tokens=20, logprobs=True, prompt_logprobs=True)
        for n, length in enumerate([150, 2, 33])
    ]
    replies = direct(model, max_num_tokens=40).run_all(requests)
    for request, reply in zip(requests, replies, strict=True):
        prompt_ids, sequence = request.prompt_ids, reply.only
        assert sequence.tokens == reference_ids(model, prompt_ids, 20, eos_token_id=None)
        expected = reply_logprobs(model, prompt_ids, sequence.tokens).max(-1).values
        assert sequence.logprobs == pytest.approx(expected.tolist(), abs=2e-3)
        by_position = reference_logprobs(model, prompt_ids)[:-1]
        expected = by_position.gather(1, torch.tensor(prompt_ids[1:])[:, None]).flatten()
        assert sequence.prompt_logprobs == pytest.approx(expected.tolist(), abs=2e-3)


def test_real_gpt2_writes_what_transformers_does():
    model, prompt_ids = "distilbert/distilgpt2", (464, 3139, 286, 4881, 318)
    reply = direct(model).run(Request(prompt_ids=prompt_ids, max_tokens=12))
    assert reply.only.tokens == reference_ids(model, prompt_ids, 12)


@pytest.mark.parametrize(
    ("model_type", "config"),
    [("gemma2", {}), ("bloom", {}), ("mamba", {"state_size": 4}), ("mpt", {})],
)
def test_models_that_paged_attention_would_change_are_refused(model_type, config):
    with pytest.raises(SetupError, match=f"cannot run .*{model_type}.*Use TensorRT-LLM"):
        load(small_model(model_type, **config))


@pytest.fixture
def checkpoint(tmp_path):
    return shutil.copytree(small_model("llama"), tmp_path / "model")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"quantization_config": {"quant_method": "gptq", "bits": 4}}, "quantized"),
        ({"intermediate_size": 96}, r"has shape \(128, 64\), but config.json implies \(96, 64\)"),
        ({"num_hidden_layers": 3}, "lack model.layers.2"),
        ({"model_type": "no-such-kind"}, "cannot read the config"),
    ],
)
def test_a_config_that_does_not_fit_is_named(checkpoint, change, message):
    config = checkpoint / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(SetupError, match=message):
        load(checkpoint)


def test_truncated_or_missing_weights_are_named(checkpoint):
    weights = checkpoint / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:5000])
    with pytest.raises(SetupError, match="download it again"):
        load(checkpoint)
    weights.unlink()
    with pytest.raises(SetupError, match="load-format dummy"):
        load(checkpoint)
