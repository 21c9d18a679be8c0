"""Work that no one waits for is dropped, as clients of the real server see it."""

import httpx

WORDS = [f"w{number}" for number in range(1024)]


def test_a_deadline_that_passes_before_tokenizing_ends_every_choice(server):
    prompts = [" Hi" * 3500] * 64  # A short one could be tokenized in time.
    body = {"prompt": prompts, "n": 2, "bad_words": WORDS, "max_tokens": 500, "timeout_ms": 1}
    reply = httpx.post(f"{server.api_url}/v1/completions", json=body, timeout=120).json()
    assert [(it["text"], it["finish_reason"]) for it in reply["choices"]] == [("", "length")] * 128
    assert reply["usage"]["total_tokens"] == 0
