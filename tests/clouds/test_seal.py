"""The SDKs that a test's child process loads are pointed at loopback, and have no keys."""

import json
import subprocess
import sys

import pytest

from tests.clouds import seal

SHOW = {
    "e2b": """
from e2b import ConnectionConfig
found = ConnectionConfig()
found = [found.api_url, found.get_sandbox_url("id", "domain"), found.api_key]
""",
    "modal": """
from modal.config import config
found = [config["server_url"], config["streams_url"], config["token_secret"]]
""",
}


@pytest.mark.usefixtures("cloud")
def test_the_sdk_is_pointed_at_loopback(provider):
    code = SHOW[provider] + "import json\nprint(json.dumps(found))"
    shown = json.loads(subprocess.check_output([sys.executable, "-c", code]))
    assert shown == [seal.URLS[provider], seal.URLS[provider], None]
    assert seal.URLS[provider].startswith("http://127.0.0.1:")
