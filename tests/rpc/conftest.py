import pytest

from tests.rpc.wire import stub_of
from tests.servers import start_server


@pytest.fixture
def stub(server):
    with stub_of(server) as stub:
        yield stub


@pytest.fixture(scope="package")
def small_server():
    """A server whose limits are quick to reach."""
    with start_server("--memory-limit", "64MiB", "--queue-limit", 40, "--message-limit", "8MiB") as server:
        yield server
