"""Probe a running server with a real one-token generation. Exits 0 if it is ready, else 1."""

import argparse
import math

from tokentide.cli.ports import local_address
from tokentide.settings_loader import load_settings
from tokentide_client import Client, ServerError, UnavailableError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--url",
        metavar="HOST:PORT",
        help="Triton's gRPC address (default: from TOKENTIDE_* variables, else 127.0.0.1:8001)",
    )
    parser.add_argument(
        "--timeout", type=seconds, default=10.0, metavar="S", help="seconds to wait (default: 10)"
    )
    parser.add_argument(
        "--live",
        action="store_true",
        help="also pass while the server drains or restarts its engine, as a liveness probe should",
    )


def seconds(text: str) -> float:
    if not 0 < (value := float(text)) < math.inf:
        raise ValueError(text)
    return value


def run(args: argparse.Namespace) -> int:
    with Client(args.url or _configured_url()) as client:
        try:
            client.probe(timeout=args.timeout)
        except (UnavailableError, ServerError):
            health = client.health(timeout=args.timeout) if args.live else None
            if health is None or health.state not in ("down", "draining"):
                raise
            print(health.state)
        else:
            print("ready")
    return 0


def _configured_url() -> str:
    settings = load_settings()
    return local_address(settings.host, settings.grpc_port)
