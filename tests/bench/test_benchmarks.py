"""The benchmark scripts, on a miniature of the model that they make."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from benchmarks.make_model import VOCAB_SIZE, write_model
from tests.support.server import clean_env

MINIATURE = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("miniature")
    write_model(folder, **MINIATURE)
    return folder


def run_script(name, model, out, arguments):
    done = subprocess.run(
        [sys.executable, "-m", f"benchmarks.{name}", "--model", model, "--out", out, *arguments],
        cwd=Path(__file__).parents[2],
        env=clean_env({"TOKENTIDE_CPU_THREADS": 1, "TOKENTIDE_MAX_SEQ_LEN": 256}),
        capture_output=True,
        text=True,
    )
    print(done.stdout, done.stderr)
    return done, json.loads((out / f"{name}.json").read_text())


def test_every_id_of_the_made_up_tokenizer_is_whole_text(model):
    tokenizer = AutoTokenizer.from_pretrained(model)
    assert len(tokenizer) == VOCAB_SIZE == 128_256
    ids = [[token] for token in range(VOCAB_SIZE)]
    texts = tokenizer.backend_tokenizer.decode_batch(ids, skip_special_tokens=False)
    assert all(text and text.isascii() for text in texts)
    chat = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Tide, 6.5!"}], tokenize=False
    )
    assert tokenizer.decode(tokenizer.encode(chat, add_special_tokens=False)) == chat
    assert "Tide, 6.5!" in chat


def test_compare_measures_every_part_and_survives_a_failing_workload(model, tmp_path):
    done, results = run_script("compare", model, tmp_path, ["gpu", "--workloads", "300/2@1,8/4@2"])
    measured = [m for m in results["measurements"] if m["load"]["concurrency"] == 2]
    assert [m["target"] for m in measured] == ["floor", "generate", "engine", "ensemble", "gateway"]
    assert [m["output_tokens"] for m in measured[1:]] == [8] * 4
    assert all(m["tokens_per_s"] > 0 for m in measured)
    assert "ensemble / engine" in done.stdout
    assert (tmp_path / "compare.png").stat().st_size
    assert done.returncode == 1
    assert [failure.split(",")[0] for failure in results["failures"]] == [
        "engine",
        "ensemble",
        "gateway",
    ]


def test_disaggregation_times_hand_offs_and_gaps(model, tmp_path):
    sizes = "--prompt-tokens 64 --handoffs 2 --streams 2 --reply-tokens 8 --long-prompts 2"
    done, results = run_script("disaggregation", model, tmp_path, sizes.split())
    assert done.returncode == 0
    # One layer, keys and values, 2 heads of 16 float32 values.
    assert results["handoff"]["bytes"] == 64 * 2 * 2 * 16 * 4
    assert [ms > 0 for ms in results["handoff"]["transfer_ms"]] == [True] * 3
    assert [m["target"] for m in results["measurements"]] == ["pooled"] * 3 + ["single"] * 3
