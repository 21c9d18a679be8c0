"""Loaded by schemathesis. Keeps generations short, and lets them past the check of `model`."""

import random

import schemathesis

MOST_TOKENS = 3
CONTEXT = 4096


def shorten(values, name):
    value = values.get(name)
    if value is None or (isinstance(value, int) and MOST_TOKENS < value <= CONTEXT):
        values[name] = MOST_TOKENS


@schemathesis.hook
def before_call(context, case, kwargs):
    body = case.body
    if not isinstance(body, dict):
        return
    if case.path.startswith("/v1/"):
        if isinstance(body.get("model"), str):
            body["model"] = "tgi"
        # With so many fields at random, two nearly always conflict. A few reach the engine.
        draw = random.Random(repr(body))
        optional = sorted(body.keys() - {"prompt", "messages"})
        for name in draw.sample(optional, max(len(optional) - draw.choice([2, 4, 8, 99]), 0)):
            del body[name]
        if body.get("prompt") == "" and draw.random() < 0.9:
            body["prompt"] = "Hi"
        for message in body["messages"] if isinstance(body.get("messages"), list) else ():
            if isinstance(message, dict) and message.get("content") is None:
                message["content"] = "Hi"
        newer = "max_completion_tokens"
        shorten(body, newer if body.get(newer) else "max_tokens")
    elif isinstance(body.setdefault("parameters", {}), dict):
        shorten(body["parameters"], "max_new_tokens")
