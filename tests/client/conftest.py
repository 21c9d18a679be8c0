import pytest

from tests.client.parrot import running_parrot, wait_for_active
from tokentide_client import Client


@pytest.fixture(scope="package")
def parrot():
    with running_parrot() as server:
        yield server


@pytest.fixture
def client(parrot):
    with Client(parrot.grpc_url, timeout=120) as client:
        yield client
    wait_for_active(parrot, 0)
