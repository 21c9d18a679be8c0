"""Loaded by schemathesis. Keeps generations short, and lets them past the check of `model`."""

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
        newer = "max_completion_tokens"
        shorten(body, newer if body.get(newer) else "max_tokens")
    elif isinstance(body.setdefault("parameters", {}), dict):
        shorten(body["parameters"], "max_new_tokens")
