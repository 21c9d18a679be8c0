"""Two gateways: `serve`'s own, for a real model's results, and one alone in front of the parrot."""

import openai
import pytest
from huggingface_hub import InferenceClient

from tests.client.parrot import running_parrot
from tests.gateway.running import KEY, http_client, running_gateway


@pytest.fixture(scope="package")
def parrot():
    with running_parrot() as server:
        yield server


@pytest.fixture(scope="package")
def gateway(parrot):
    with running_gateway(parrot.grpc_url) as gateway:
        yield gateway
        assert KEY not in gateway.log()
        assert "Traceback" not in gateway.log()


@pytest.fixture
def http(gateway):
    with http_client(gateway.url) as client:
        yield client


@pytest.fixture
def parrot_api(gateway):
    with openai.OpenAI(base_url=f"{gateway.url}/v1", api_key=KEY, max_retries=0) as client:
        yield client


@pytest.fixture
def parrot_hub(gateway):
    with InferenceClient(gateway.url, provider="hf-inference", api_key=KEY) as client:
        yield client


@pytest.fixture
def api(server):
    with openai.OpenAI(base_url=f"{server.api_url}/v1", api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture
def hub(server):
    with InferenceClient(base_url=server.api_url, api_key="none") as client:
        yield client
