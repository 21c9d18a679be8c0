import pytest

from tests.support.tokenizer_folders import BOS_ID, byte_level_folder, reference_tokenizer
from tokentide.errors import InvalidRequestError
from tokentide.text.encoder import Encoder


def encoder(folder, context=1 << 20):
    return Encoder(reference_tokenizer(folder), context)


@pytest.mark.parametrize("text", ["the red kite", " 鱻🦩\n\n", "word " * 20_000], ids=len)
def test_ids_equal_transformers(folder, text):
    assert encoder(folder).encode(text) == reference_tokenizer(folder).encode(text)


@pytest.mark.parametrize("templated", [False, True])
@pytest.mark.parametrize("text", ["the", "<s>the", "<s><s>the"])
def test_a_model_with_a_bos_gets_exactly_one(llama_style, text, templated):
    ids = encoder(llama_style).encode(text, templated=templated)
    assert ids == reference_tokenizer(llama_style).encode("the")
    assert ids[0] == BOS_ID


def test_no_bos_is_added_on_request_or_where_the_model_uses_none(llama_style):
    assert BOS_ID not in encoder(llama_style).encode("the", add_special=False)
    assert encoder(byte_level_folder()).encode("") == []


@pytest.mark.parametrize("repeats", [1, 30_000])
def test_truncation_keeps_the_bos_and_the_end(llama_style, repeats):
    ids = encoder(llama_style, context=8).encode("the red " * repeats + "kite flew", keep_last=3)
    assert ids == reference_tokenizer(llama_style).encode("kite flew")


def test_a_huge_text_is_refused_after_a_small_part_of_it():
    with pytest.raises(InvalidRequestError, match=r"context of 512 .* last 65536 characters"):
        encoder(byte_level_folder(), context=512).encode("word " * 800_000)


def test_a_word_is_spelt_with_and_without_a_space():
    tokenizer = reference_tokenizer(byte_level_folder())
    spellings = encoder(byte_level_folder()).spellings("Paris")
    assert sorted(tokenizer.decode(list(ids)) for ids in spellings) == [" Paris", "Paris"]


def test_spans_of_a_huge_text_that_is_truncated(llama_style):
    text, subject = "the red " * 30_000 + "kite flew", encoder(llama_style, context=8)
    spans = subject.spans(text, subject.encode(text, keep_last=3), add_special=True, keep_last=3)
    assert [text[start:stop] for start, stop in spans] == ["", " kite", " flew"]


def test_spans_point_into_the_text(llama_style):
    text, subject = "the red kite", encoder(llama_style)
    spans = subject.spans(text, subject.encode(text), add_special=True)
    assert [text[start:stop] for start, stop in spans] == ["", "the", " red", " kite"]
