"""What `doctor` says of a checkpoint before it loads, against what the engine then does."""

import codecs
import json
import re
import shutil

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.engine.architectures import ALL, family_model, reference
from tests.engine.direct import direct
from tests.engine.test_models import change_config
from tests.support.adapters import peft_adapter
from tests.support.models import TINY, tiny_model
from tokentide.cli.doctor.model import check_model
from tokentide.engine.cpu import CpuKernels
from tokentide.engine.models import load_model
from tokentide.engine.models.outline import outline_model
from tokentide.errors import SetupError
from tokentide.settings.fields import Settings
from tokentide.supervisor.downloads import fetch_models


def report(folder, **settings):
    settings = Settings(model=str(folder), tokenizer=str(tiny_model()), **{"gpus": ()} | settings)
    return "\n".join(" ".join(each) for each in check_model(settings, check_fit=True))


def config_only(folder, model_type, **config):
    AutoConfig.for_model(model_type, **config).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("name", ALL)
def test_an_outline_is_what_loads(name, tmp_path):
    folder = family_model(name)
    shutil.copy(folder / "config.json", tmp_path)
    outline = outline_model(tmp_path, Settings(), "cpu")
    model = load_model(folder, Settings(), CpuKernels())
    assert (outline.path, outline.max_seq_len) == (model.path, model.max_seq_len)
    assert vars(outline.layout) == vars(model.layout)
    # A short context keeps the rotary tables out of the sum.
    counted = outline_model(tmp_path, Settings(max_seq_len=8), "cpu").weight_bytes
    assert counted == pytest.approx(4 * reference(folder).num_parameters(), rel=0.01)


def test_16_bit_weights_are_counted_in_16_bits(tmp_path):
    config_only(tmp_path, "llama", dtype="bfloat16")
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tmp_path))
    for device in ("cuda", "cpu"):
        counted = outline_model(tmp_path, Settings(), device).weight_bytes
        assert counted == pytest.approx(2 * model.num_parameters(), rel=0.001)


@pytest.mark.parametrize(
    ("quantization", "bits"),
    [
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, 8 + 32 / 128),
        ({"quant_method": "awq", "bits": 4, "group_size": 128}, 4 + (16 + 8) / 128),
    ],
)
def test_quantized_weights_stay_small_only_on_a_gpu(quantization, bits, tmp_path):
    config_only(tmp_path, "llama", num_hidden_layers=2, vocab_size=8, max_position_embeddings=8)
    change_config(tmp_path, quantization_config=quantization)
    values = 2 * (4 * 4096 * 4096 + 3 * 4096 * 11008)
    for device, each in ("cuda", bits), ("cpu", 32):
        counted = outline_model(tmp_path, Settings(), device).weight_bytes
        assert counted == pytest.approx(values * each / 8, rel=0.002)


@pytest.mark.parametrize(
    ("model_type", "cause"),
    [
        ("bert", "cannot continue a text"),
        ("xlnet", "cannot continue a text"),
        ("xlm", "cannot continue a text"),
        ("big_bird", "cannot continue a text"),
        ("roformer", "cannot continue a text"),
        ("cpmant", "see those after them"),
        ("t5", "encoder-decoder"),
        ("vit", "cannot run"),
    ],
)
def test_doctor_and_the_engine_refuse_alike(model_type, cause, tmp_path):
    config_only(tmp_path, model_type)
    said = report(tmp_path, load_format="dummy")
    assert "problem Model" in said
    assert cause in said
    with pytest.raises(SetupError, match=cause):
        load_model(tmp_path, Settings(load_format="dummy"), CpuKernels())


def test_any_config_that_says_it_is_not_causal_is_refused(tmp_path):
    assert "cannot continue a text" in report(config_only(tmp_path, "gpt2", causal=False))


def test_a_model_run_by_transformers_refuses_an_fp8_cache(tmp_path):
    said = report(config_only(tmp_path, "gpt2"), kv_cache_dtype="fp8")
    assert "problem Model kv_cache_dtype fp8 is only for the fused families" in said


def test_a_stretched_context_and_its_limits(tmp_path):
    rope = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 64}
    config = TINY | {"model_type": "qwen2", "max_position_embeddings": 64, "rope_scaling": rope}
    (tmp_path / "config.json").write_text(json.dumps(config))
    said = report(tmp_path, load_format="dummy")
    assert "ok Path the fused qwen2 decoder" in said
    assert "a context of 256 tokens" in said
    assert "problem" not in said
    assert "lacks some or all of its weights" in report(tmp_path)
    assert "at most the model's context (256), got 300" in report(tmp_path, max_seq_len=300)
    assert "which holds 128 tokens" in report(tmp_path, kv_cache_tokens=128)
    assert "problem Model the KV cache holds 128" in report(
        tmp_path, kv_cache_tokens=128, max_seq_len=200
    )


def test_a_decoder_inside_a_model_that_sees(tmp_path):
    config_only(tmp_path, "mistral3", text_config=TINY | {"model_type": "mistral"})
    assert "ok Path the fused mistral decoder" in report(tmp_path, load_format="dummy")


def test_an_adapter_is_named_as_one(tmp_path):
    adapter = {"peft_type": "LORA", "base_model_name_or_path": "harbour/base"}
    (tmp_path / "adapter_config.json").write_text(json.dumps(adapter))
    assert "is a PEFT adapter for harbour/base" in report(tmp_path)
    with pytest.raises(SetupError, match=r"PEFT adapter for harbour/base.*--lora NAME="):
        fetch_models(Settings(model=str(tmp_path)))


def test_an_adapter_among_a_models_files_is_never_taken_in_silence(tmp_path, caplog):
    shutil.copytree(peft_adapter(tiny_model()), tmp_path, dirs_exist_ok=True)
    shutil.copy(tiny_model() / "config.json", tmp_path)
    assert "is a PEFT adapter for" in report(tmp_path)
    shutil.copy(tiny_model() / "model.safetensors", tmp_path)
    assert "problem" not in report(tmp_path)
    assert "also holds an adapter, which is not applied" in caplog.text


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("config.json", lambda data: codecs.BOM_UTF8 + data, "byte order mark"),
        ("config.json", lambda data: data.decode().encode("utf-16"), "UTF-16"),
        ("model.safetensors", lambda _: b"version https://git-lfs.github.com", "Git LFS pointer"),
    ],
)
def test_doctor_and_the_engine_name_how_a_file_was_spoilt(file, content, cause, tmp_path):
    shutil.copytree(family_model("llama"), tmp_path, dirs_exist_ok=True)
    (tmp_path / file).write_bytes(content((tmp_path / file).read_bytes()))
    assert cause in report(tmp_path)
    with pytest.raises(SetupError, match=cause):
        direct(tmp_path)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"rope_scaling": {"type": "linear", "factor": "2"}}, "rope_scaling.factor in .* text '2'"),
        ({"rope_theta": "1e6"}, "rope_theta in .* must be a number"),
        ({"text_config": {"head_dim": "16"}}, "text_config.head_dim in .* must be a number"),
        ({"quantization_config": "awq"}, "quantization_config in .* must be an object, got 'awq'"),
    ],
)
def test_a_value_of_the_wrong_type_is_named_before_the_start(change, cause, tmp_path):
    change_config(config_only(tmp_path, "llama", **TINY), **change)
    assert re.search(f"problem .*{cause}", report(tmp_path))
    with pytest.raises(SetupError, match=cause):
        fetch_models(Settings(model=str(tmp_path)))


def test_doctor_knows_that_a_model_which_takes_no_positions_is_not_batched(tmp_path):
    config_only(tmp_path, "marian", is_encoder_decoder=False, d_model=32, decoder_layers=1)
    assert "marian, one sequence at a time" in report(tmp_path, load_format="dummy")


def test_doctor_refuses_a_gpu_that_is_too_old_for_the_engine(monkeypatch):
    answers = {"device_count": 1, "get_device_capability": (7, 5), "get_device_name": "Tesla T4"}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    assert "problem Model Tesla T4 lacks bf16" in report(tiny_model(), gpus=(0,))


def test_doctor_checks_each_adapter(tmp_path):
    shutil.copytree(peft_adapter(tiny_model()), tmp_path / "good")
    shutil.copytree(peft_adapter(tiny_model(num_hidden_layers=1)), tmp_path / "other")
    found = report(tiny_model(), lora_dir=str(tmp_path))
    assert "ok Adapters would serve good" in found
    assert "warning Adapters other: it is for another base model" in found
    assert "problem Model lora_dir must be a folder" in report(tiny_model(), lora_dir="./none")


def test_a_start_says_which_path_it_took(server):
    assert "running the fused llama decoder" in server.log().partition("\nReady")[0]


def test_a_draft_model_of_another_vocabulary_is_refused_before_the_start(tmp_path):
    draft = shutil.copytree(tiny_model(), tmp_path / "draft")
    assert "problem" not in report(tiny_model(), speculative=str(draft))
    tokenizer = json.loads((draft / "tokenizer.json").read_text())
    ids = tokenizer["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    (draft / "tokenizer.json").write_text(json.dumps(tokenizer))
    reason = f"another vocabulary than {tiny_model()}: its token {ids['b']} is 'b', not 'a'"
    assert reason in report(tiny_model(), speculative=str(draft))
    with pytest.raises(SetupError, match=reason):
        fetch_models(Settings(model=str(tiny_model()), speculative=str(draft)))
    bare = tiny_model("llama", None, vocab_size=10_000)
    assert "its vocab_size is 10000, not 49152" in report(tiny_model(), speculative=str(bare))


def test_doctor_refuses_the_speculation_that_a_start_would(tmp_path):
    huge = TINY | {"hidden_size": 16384, "intermediate_size": 1 << 20, "num_hidden_layers": 50}
    draft = str(config_only(tmp_path, "llama", **huge))
    reason = f"the draft model {draft} does not fit"
    assert reason in report(tiny_model(), speculative=draft)
    with pytest.raises(SetupError, match=reason):
        direct(tiny_model(), speculative=draft)
    assert "recurrent layers" in report(family_model("qwen3_5"), speculative="ngram")
    assert "must be ngram or a draft model" in report(tiny_model(), speculative="./n-gram")
    assert "speculative_tokens needs speculative" in report(tiny_model(), speculative_tokens=3)
