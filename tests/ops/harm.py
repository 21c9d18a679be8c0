"""Shared by the tests that harm a real server."""

import contextlib
import subprocess
from pathlib import Path

import httpx

from tests.support.server import TOKENTIDE, clean_env, is_alive, wait_until
from tokentide_client import Client, ClientError


def open_streams(client, count, max_tokens=4000):
    """Handles of long replies, each with its first token."""
    handles = [
        client.submit(f"Stream {index}:", max_tokens=max_tokens, ignore_eos=True)
        for index in range(count)
    ]
    wait_until(lambda: all(h.usage.completion_tokens for h in handles), "first tokens")
    return handles


@contextlib.contextmanager
def gateway_stream(server, max_tokens):
    """The data of each event of an OpenAI completion."""
    (model,) = httpx.get(f"{server.api_url}/v1/models", timeout=120).json()["data"]
    body = {
        "model": model["id"],
        "prompt": "The tide",
        "max_tokens": max_tokens,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    with httpx.stream("POST", f"{server.api_url}/v1/completions", json=body, timeout=120) as reply:
        reply.raise_for_status()
        yield (line[6:] for line in reply.iter_lines() if line.startswith("data: "))


def state(server):
    """None if Triton does not answer."""
    with contextlib.suppress(ClientError), Client(server.grpc_url) as client:
        return client.health(timeout=2).state
    return None


def gateway_health(server):
    with contextlib.suppress(httpx.TransportError):
        return httpx.get(f"{server.api_url}/health", timeout=30).status_code
    return None


def health_command(server, *flags):
    command = [*TOKENTIDE, "health", "--url", server.grpc_url, *flags]
    return subprocess.run(command, env=clean_env(), capture_output=True, text=True)


class Footprint:
    """The processes and files that a server has now."""

    def __init__(self, server):
        self.processes = server.descendants()
        arguments = dict(word.partition("=")[::2] for word in server.triton().cmdline())
        self._folder = Path(arguments["--model-repository"])
        wait_until(lambda: len(self._files()) > 1, "Triton's shared memory")

    def _files(self):
        return list(Path("/dev/shm").glob(f"{self._folder.name}*"))

    def left(self):
        return [*filter(is_alive, self.processes), *self._files()]
