"""Write a folder with Llama-3.1-8B's shape and no weights, for `--load-format dummy`.

    python -m benchmarks.make_model /tmp/llama-8b-shape

Needs no network. Random weights draw any id, so every id of the made-up tokenizer decodes to
whole characters: a real one would make the server hold back broken UTF-8, which real replies
seldom have. Its tokens are printable ASCII and short words; any other byte is read as `?`.
"""

import argparse
import json
from itertools import count, islice, product
from pathlib import Path
from string import ascii_lowercase
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

VOCAB_SIZE = 128_256
BOS, EOS, END_OF_TURN = "<|begin_of_text|>", "<|end_of_text|>", "<|eot_id|>"
SPECIAL_TOKENS = [BOS, EOS, "<|start_header_id|>", "<|end_header_id|>", END_OF_TURN]
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "<|start_header_id|>{{ message.role }}<|end_header_id|>\n\n{{ message.content }}<|eot_id|>"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}"
)
LLAMA_3_1_8B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 131_072,
    "rope_theta": 500_000.0,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
    "vocab_size": VOCAB_SIZE,
    # Without a recent version, transformers takes the tokenizer for a faulty one of Mistral's.
    "transformers_version": "5.0.0",
}
TINY = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
# How byte-level vocabularies spell the blanks.
_SPACE, _NEWLINE, _TAB = "Ġ", "Ċ", "ĉ"


def make_tokenizer() -> Tokenizer:
    characters = [*map(chr, range(ord("!"), ord("~") + 1)), _SPACE, _NEWLINE, _TAB]
    all_words = (
        _SPACE + "".join(letters)
        for length in count(1)
        for letters in product(ascii_lowercase, repeat=length)
    )
    words = list(islice(all_words, VOCAB_SIZE - len(characters) - len(SPECIAL_TOKENS)))
    vocabulary = {token: index for index, token in enumerate(characters + words)}
    merges = [(word[:-1], word[-1]) for word in words]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{BOS} $A", special_tokens=[(BOS, tokenizer.token_to_id(BOS))]
    )
    return tokenizer


def write_model(folder: Path, **config: Any) -> None:
    """`config` replaces entries of Llama-3.1-8B's configuration."""
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer = make_tokenizer()
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    ids = {
        "bos_token_id": tokenizer.token_to_id(BOS),
        "eos_token_id": [tokenizer.token_to_id(token) for token in (EOS, END_OF_TURN)],
    }
    files = {
        "config.json": LLAMA_3_1_8B | ids | config,
        "generation_config.json": ids,
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": BOS,
            "eos_token": END_OF_TURN,
            "chat_template": CHAT_TEMPLATE,
            "clean_up_tokenization_spaces": False,
        },
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content, indent=2) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, help="fewer than 32 load faster")
    parser.add_argument("--tiny", action="store_true", help="a miniature, to rehearse on a CPU")
    args = parser.parse_args()
    if any(args.folder.glob("*.safetensors")):
        parser.error(f"{args.folder} holds a real model, whose files would be overwritten")
    layers = {"num_hidden_layers": args.layers} if args.layers else {}
    write_model(args.folder, **(TINY if args.tiny else {}) | layers)


if __name__ == "__main__":
    main()
