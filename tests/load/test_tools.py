"""Brief runs of locust and perf_analyzer, through their scripts, against the real server."""

import csv
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.perf_analyzer import read_export
from tests.support.server import clean_env, free_ports
from tokentide.errors import SetupError

SCRIPTS = Path(__file__).parents[2] / "scripts"
USERS = ("ShortChat", "LongPrompt", "SharedPrefix", "EarlyLeaver", "Gateway")


def script(name, *arguments, prefix=()):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    return subprocess.run(
        [*prefix, SCRIPTS / name, *map(str, arguments)],
        env=clean_env({"VIRTUAL_ENV": sys.prefix, "PATH": path}),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=400,
    )


def load_test(server, folder, *arguments):
    urls = ("--host", server.grpc_url, "--api-url", server.api_url)
    done = script("load-test", *urls, "--run-time", "300s", "--csv", folder / "run", *arguments)
    with (folder / "run_stats.csv").open() as file:
        return done, {row["Name"]: row for row in csv.DictReader(file)}


def test_every_kind_of_user_streams_and_is_counted_in_tokens(server, tmp_path):
    done, rows = load_test(server, tmp_path, "-u", 30, "--requests-per-user", 1)
    assert done.returncode == 0, done.stderr
    assert {int(rows[user]["Failure Count"]) for user in USERS} == {0}
    tokens = {user: float(rows[user]["Average Content Size"]) for user in USERS}
    assert 0 < tokens.pop("EarlyLeaver") < 8 * 64
    assert set(tokens.values()) == {64}
    requests = sum(int(rows[user]["Request Count"]) for user in USERS)
    assert int(rows["Aggregated"]["Request Count"]) == requests == 30
    assert int(rows["first token"]["Request Count"]) == requests
    means = {name: float(row["Average Response Time"]) for name, row in rows.items()}
    assert 0 < means["per token"] < means["Aggregated"] > means["first token"] > 0
    # Users that blocked one another would have one stream open at a time.
    wall_ms = 1000 * requests * float(rows["Aggregated"]["Average Content Size"]) / means["output"]
    assert requests * means["Aggregated"] / wall_ms > 10


def test_failures_and_thresholds_set_the_exit_status(server, tmp_path):
    done, rows = load_test(
        server,
        tmp_path,
        *("--requests-per-user", 2, "-u", 5, "--reply-tokens", 4, "--long-prompt-words", 5000),
        *("--max-first-token-ms", 0.001, "--min-tokens-per-s", 1e9, "ShortChat", "LongPrompt"),
    )
    assert done.returncode == 1
    too_long = rows["LongPrompt"]
    assert int(too_long["Failure Count"]) == int(too_long["Request Count"]) == 2
    assert float(too_long["Average Content Size"]) == 0
    for missed in ("failed, above 0.0%", "p99 of first token", "tokens/s is below"):
        assert missed in done.stderr


def test_the_locustfile_needs_only_the_client_package():
    check = "import sys, tests.load.locustfile; sys.exit('tokentide' in sys.modules)"
    subprocess.run(
        [sys.executable, "-c", f"import locust; {check}"], cwd=SCRIPTS.parent, check=True
    )


# At fixed addresses, the pointers that an old perf_analyzer exports always read as NaN.
@pytest.mark.parametrize("prefix", [(), ("setarch", "-R")], ids=["as usual", "at fixed addresses"])
def test_perf_analyzer_streams_and_is_counted_in_tokens(server, tmp_path, prefix):
    if subprocess.run([*prefix, "true"]).returncode:
        pytest.skip("this system does not allow fixed addresses")
    places = ("--url", server.grpc_url, "--out", tmp_path)
    lengths = ("--input-tokens", 20, "--output-tokens", 12)
    load = ("--concurrency", 3, "--requests", 9)
    done = script("perf-analyzer", *places, *lengths, *load, prefix=prefix)
    assert done.returncode == 0, done.stderr
    [result] = json.loads((tmp_path / "results.json").read_text())["measurements"]
    assert (result["completed"], result["input_tokens"], result["output_tokens"]) == (9, 180, 108)
    assert 0 < result["first_token_ms"]["p50"] <= result["request_ms"]["p50"]


def test_stale_counts_in_an_empty_final_response_are_not_tokens(tmp_path):
    outputs = [
        {"num_input_tokens": 20, "num_output_tokens": 1, "finish_reason": ""},
        {"num_input_tokens": 20, "num_output_tokens": 2, "finish_reason": "length"},
        {"num_input_tokens": 1495944849, "num_output_tokens": 1495951202, "finish_reason": ""},
    ]
    request = {"timestamp": 0, "response_timestamps": [1, 2, 3], "response_outputs": outputs}
    export = tmp_path / "export.json"
    export.write_text(json.dumps({"experiments": [{"requests": [request]}]}))
    [record] = read_export(export).records
    assert (record.input_tokens, record.output_tokens, len(record.chunks_s)) == (20, 3, 2)


@pytest.mark.parametrize("written", ["", '{"experiments":[{"requests":[{"end_log_prob":'])
def test_an_unfinished_export_is_named_with_its_cause(tmp_path, written):
    (tmp_path / "export.json").write_text(written)
    with pytest.raises(SetupError, match=r"export\.json unfinished, as releases before 24\.11"):
        read_export(tmp_path / "export.json")


def test_perf_analyzer_reports_refused_requests(server, tmp_path):
    too_long = ("--output-tokens", 99999)
    done = script("perf-analyzer", "--url", server.grpc_url, "--out", tmp_path, *too_long)
    assert done.returncode == 1
    assert "max_tokens must be at most" in done.stdout + done.stderr


@pytest.mark.parametrize(("name", "flag"), [("load-test", "--host"), ("perf-analyzer", "--url")])
def test_with_no_server_each_tool_says_so(name, flag):
    url = f"127.0.0.1:{free_ports()['grpc_port']}"
    done = script(name, flag, url, *(["ShortChat"] if name == "load-test" else []))
    assert done.returncode == 1
    assert f"no server answers gRPC at {url}" in done.stderr
    assert "Traceback" not in done.stderr
