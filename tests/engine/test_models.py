"""Checkpoints as they are really saved, and clear refusals for the rest."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.contract.suite import prompt
from tests.engine.architectures import (
    WRAPPERS,
    YARN_ROPE,
    family_model,
    model_that_sees,
    reference,
)
from tests.engine.direct import direct
from tests.engine.test_families import check, request
from tests.support.models import TINY, reference_ids, tiny_model
from tokentide.engine.cpu import CpuKernels
from tokentide.engine.models import load_model
from tokentide.engine.models.config import spell_experts_for_version_4, spell_rope_for_version_4
from tokentide.errors import EngineError, SetupError
from tokentide.request import Request
from tokentide.settings.fields import Settings


def small_model(model_type, **config):
    return tiny_model(model_type, None, vocab_size=10_000, **config)


def load(folder):
    return load_model(folder, Settings(model=str(folder)), CpuKernels())


def test_real_gpt2_writes_what_transformers_does():
    model, prompt_ids = "distilbert/distilgpt2", (464, 3139, 286, 4881, 318)
    reply = direct(model).run(Request(prompt_ids=prompt_ids, max_tokens=12))
    assert reply.only.tokens == reference_ids(model, prompt_ids, 12)


@pytest.mark.parametrize(
    ("model_type", "config", "path"),
    [
        ("mpt", {}, "at a time"),
        ("openai-gpt", {}, "with no cache"),
        # Its attention takes the plug, and only the comparison at the start shows that to be wrong.
        ("doge", {}, "at a time"),
    ],
)
def test_models_that_paged_attention_would_change_run_without_it(model_type, config, path):
    folder = small_model(model_type, **config)
    assert load(folder).path.endswith(path)
    assert writes(folder) == greedy(reference(folder))


_WHISPER = {"decoder_layers": 2, "encoder_layers": 2, "decoder_attention_heads": 4}
_LLAMA4 = {"intermediate_size_mlp": 32, "num_local_experts": 2, "no_rope_layers": [1, 0]}


@pytest.mark.parametrize(
    ("model_type", "config", "context"),
    [
        ("whisper", _WHISPER | {"max_target_positions": 50, "max_position_embeddings": None}, 50),
        ("roberta", {"is_decoder": True, "max_position_embeddings": 50, "pad_token_id": 1}, 48),
        ("llama4_text", _LLAMA4 | {"floor_scale": 40}, 40),
        ("moshi", {"ffn_dim": 64, "sliding_window": 30}, 30),
        # No layer has this window.
        ("smollm3", {"sliding_window": 20, "max_position_embeddings": 60}, 60),
    ],
)
def test_a_model_run_by_transformers_is_right_to_the_end_of_its_context(
    model_type, config, context
):
    folder = small_model(model_type, **config)
    engine, full = direct(folder, max_num_tokens=16), request(0, context - 4, max_tokens=4)
    assert engine.executor.info.max_seq_len == context
    check(folder, [full], [engine.run(full)])


def test_a_decoder_that_transformers_lists_only_among_models_that_see(tmp_path):
    sizes = {"n_routed_experts": 4, "moe_intermediate_size": 16, "num_key_value_heads": 4}
    sizes |= {"vocab_size": 10_000, "q_lora_rank": 16, "kv_lora_rank": 16, "head_dim": 128}
    model = AutoModelForImageTextToText.from_config(
        AutoConfig.for_model("mistral4", **TINY | sizes)
    )
    model.save_pretrained(tmp_path)
    assert writes(tmp_path) == greedy(model.eval())


def change_config(folder, **change):
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))


def change_weights(folder, change):
    """`change` edits the dictionary of tensors."""
    weights = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    change(weights)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


@pytest.fixture
def checkpoint(tmp_path):
    return shutil.copytree(small_model("llama"), tmp_path / "model")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"quantization_config": {"quant_method": "gptq", "bits": 3}}, "quantized with bits 3"),
        ({"intermediate_size": 96}, r"has shape \(128, 64\), but config.json implies \(96, 64\)"),
        ({"num_hidden_layers": 3}, "lack model.layers.2"),
        ({"model_type": "no-such-kind"}, "cannot read the config"),
        ({"is_causal": False}, "sets is_causal to False, so it embeds text"),
        ({"hidden_act": "no-such-gate"}, "transformers does not know 'no-such-gate'"),
        ({"num_hidden_layers": 0}, "num_hidden_layers in the config .* above 0, got 0"),
        ({"rope_parameters": {"rope_theta": None}}, "rope_theta in the config .* a number"),
        ({"rope_scaling": {"type": "linear", "factor": 0}}, "factor in the config .* above 0"),
        (
            {"model_type": "qwen3_5_text", "layer_types": ["linear_attention"] * 2},
            "layer_types in the config .* at least one full_attention",
        ),
        ({"model_type": "mistral", "sliding_window": -1}, "sliding_window in the config .* got -1"),
        ({"model_type": "mixtral", "num_experts_per_tok": 9}, r"number of experts \(8\), got 9"),
    ],
)
def test_a_config_that_does_not_fit_is_named(checkpoint, change, message):
    change_config(checkpoint, **change)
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


def test_quantized_weights_are_refused_although_the_config_does_not_tell(checkpoint):
    (marker := checkpoint / "hf_quant_config.json").write_text("{}")
    with pytest.raises(SetupError, match="quantized"):
        load(checkpoint)
    marker.unlink()
    name = "model.layers.1.mlp.up_proj.weight"
    change_weights(checkpoint, lambda w: w.update({name: w[name].to(torch.float8_e4m3fn)}))
    with pytest.raises(SetupError, match=f"{name} .* quantized"):
        load(checkpoint)


def test_a_packed_embedding_is_refused_as_quantized(checkpoint):
    name = "model.embed_tokens.weight"
    change_weights(checkpoint, lambda w: w.update({f"{name}_packed": w.pop(name)}))
    with pytest.raises(SetupError, match=f"{name} .* is quantized, which only projections"):
        load(checkpoint)


def test_weights_that_hold_nan_are_not_blamed_on_the_request(checkpoint):
    change_weights(checkpoint, lambda weights: weights["model.norm.weight"].fill_(torch.nan))
    error = direct(checkpoint).run(request(0, 5)).error
    assert isinstance(error, EngineError)
    assert "logits are NaN" in str(error)


_BETA = {"llama_4_scaling_beta": 0.5, "original_max_position_embeddings": 16}


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("llama", {"partial_rotary_factor": 0.5, "hidden_activation": "gelu_pytorch_tanh"}),
        ("llama3", {"original_max_position_embeddings": 32}),
        ("mistral", {"rope_parameters": {"rope_theta": 900.0} | _BETA}),
        ("phi3", {"layer_types": ["full_attention", "sliding_attention"]}),
        ("qwen3", {"num_experts": 4}),
        ("qwen3_5", {"num_experts": 4}),
        ("gemma2", {"rope_local_base_freq": 70.0}),
        ("gemma4", {"partial_rotary_factor": 0.5}),
    ],
)
def test_keys_from_another_familys_config_count_as_in_transformers(name, keys, tmp_path):
    folder = shutil.copytree(family_model(name), tmp_path / "model")
    change_config(folder, **keys)
    asked = request(0, 60, max_tokens=3)
    check(folder, [asked], [direct(folder).run(asked)])


def test_a_model_run_by_transformers_gets_no_random_weights(checkpoint):
    change_config(checkpoint, hidden_act="gelu")
    change_weights(checkpoint, lambda weights: weights.pop("lm_head.weight"))
    with pytest.raises(SetupError, match="lack lm_head"):
        load(checkpoint)


def writes(folder):
    return direct(folder).run(Request(prompt_ids=prompt(0), max_tokens=5)).only.tokens


def test_a_config_may_ask_transformers_for_tuples(tmp_path):
    folder = shutil.copytree(family_model("bloom"), tmp_path / "model")
    change_config(folder, return_dict=False)
    assert writes(folder) == greedy(reference(family_model("bloom")))


def test_a_head_of_its_own_wins_over_a_config_that_says_tied(checkpoint):
    change_config(checkpoint, tie_word_embeddings=True)
    assert writes(checkpoint) == reference_ids(checkpoint, prompt(0), 5, eos_token_id=None)


def test_a_tied_table_may_be_stored_as_the_head(checkpoint):
    change_config(checkpoint, tie_word_embeddings=True)
    change_weights(checkpoint, lambda weights: weights.pop("model.embed_tokens.weight"))
    assert writes(checkpoint) == reference_ids(checkpoint, prompt(0), 5, eos_token_id=None)


def test_a_whole_file_wins_over_an_earlier_index(checkpoint):
    index = {"weight_map": {"lm_head.weight": "model-00001-of-00002.safetensors"}}
    (checkpoint / "model.safetensors.index.json").write_text(json.dumps(index))
    assert writes(checkpoint) == reference_ids(checkpoint, prompt(0), 5, eos_token_id=None)


def greedy(model, length=5):
    text = list(prompt(0))
    with torch.no_grad():
        for _ in range(length):
            text.append(int(model(input_ids=torch.tensor([text])).logits[0, -1].argmax()))
    return text[-length:]


@pytest.mark.parametrize("name", ["mixtral", "granitemoe", "qwen3_moe", "qwen3_5_moe"])
def test_experts_load_in_either_layout(name, tmp_path):
    model = reference(family_model(name))
    model.save_pretrained(tmp_path, save_original_format=False, max_shard_size="1MB")
    assert writes(tmp_path) == writes(family_model(name)) == greedy(model)


@pytest.mark.parametrize(("name", "zipped"), [("qwen3", True), ("qwen3", False), ("gpt2", True)])
def test_weights_load_from_pickles(name, zipped, tmp_path):
    model = reference(family_model(name))
    model.config.save_pretrained(tmp_path)
    path = tmp_path / "pytorch_model.bin"
    torch.save(model.state_dict(), path, _use_new_zipfile_serialization=zipped)
    assert writes(tmp_path) == greedy(model)


def test_a_decoder_saved_without_its_head_is_tied_to_its_embedding(tmp_path):
    model = reference(family_model("llama"))
    model.model.save_pretrained(tmp_path)
    assert writes(tmp_path) == greedy(model)


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_model_with_a_vision_tower_serves_its_text(wrapper):
    folder = model_that_sees(wrapper)
    assert writes(folder) == greedy(reference(folder))


def test_mxfp4_experts_are_what_transformers_widens_them_to(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    def pack(weights):
        for name in [name for name in weights if name.endswith(("gate_up_proj", "down_proj"))]:
            experts, inputs, outputs = weights.pop(name).shape
            groups = (experts, outputs, inputs // 32)
            blocks = torch.randint(256, (*groups, 16), dtype=torch.uint8)
            scales = torch.randint(121, 125, groups, dtype=torch.uint8)
            weights |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            widened[name] = convert_moe_packed_tensors(blocks, scales).float().contiguous()

    packed, wide = (shutil.copytree(family_model("gpt_oss"), tmp_path / it) for it in "ab")
    widened = {}
    change_weights(packed, pack)
    change_config(packed, quantization_config={"quant_method": "mxfp4"})
    change_weights(wide, lambda weights: weights.update(widened))
    assert writes(packed) == greedy(reference(wide))


def test_a_yarn_factor_stretches_the_context(tmp_path):
    folder = shutil.copytree(family_model("qwen2"), tmp_path / "model")
    yarn = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 64}
    older_spelling = {"rope_parameters": None, "rope_theta": 10_000.0, "rope_scaling": yarn}
    change_config(folder, max_position_embeddings=64, **older_spelling)
    engine, prompt_ids = direct(folder), prompt(0, 250)
    assert engine.executor.info.max_seq_len == 256
    assert engine.run(Request(prompt_ids=prompt_ids)).only.tokens == reference_ids(
        folder, prompt_ids, 6, eos_token_id=None
    )


@pytest.mark.parametrize("name", ["qwen3", "olmoe"])
def test_a_rope_scaling_that_is_added_to_rope_parameters_keeps_their_theta(name, tmp_path):
    folder = shutil.copytree(family_model(name), tmp_path / "model")
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
    change_config(folder, rope_parameters=yarn | {"rope_theta": 50.0})
    expected = greedy(reference(folder))
    plain = {"rope_type": "default", "rope_theta": 50.0}
    change_config(folder, rope_parameters=plain, rope_scaling=yarn)
    assert writes(folder) == expected


def test_a_config_saved_by_transformers_5_keeps_its_rope_under_4():
    def read(rope):
        config = SimpleNamespace(rope_parameters=rope, rope_theta=1.0, rope_scaling=None)
        spell_rope_for_version_4(config)
        return config.rope_theta, config.rope_scaling

    assert read({"rope_type": "default", "rope_theta": 1e6}) == (1e6, None)
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
    assert read(YARN_ROPE) == (10_000.0, yarn)
    with pytest.raises(ValueError, match="transformers 5"):
        read({"full_attention": YARN_ROPE})


def test_a_config_saved_by_transformers_5_keeps_its_experts_under_4():
    config = SimpleNamespace(num_experts=128, num_local_experts=6)
    spell_experts_for_version_4(config)
    assert config.num_experts == 6
