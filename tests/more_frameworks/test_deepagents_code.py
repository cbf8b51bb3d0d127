"""deepagents' command line, which has an environment of its own."""

import json
import os
import subprocess

from sandgate import Client
from tests.backends import native
from tests.services import ROOT, ServerProcess, eventually

PROGRAM = ROOT / "tests/more_frameworks/scripted/play_deepagents_code.py"


def test_the_command_line_finds_the_provider_and_makes_attaches_and_deletes(python_in, tmp_path):
    native.require()
    config = 'default_profile = "native"\nprofiles.native.backend = "native"'
    with ServerProcess(tmp_path / "server", config) as server, Client(server.address) as client:
        printed = subprocess.check_output(
            [python_in("deepagents-code"), PROGRAM, server.address],
            env=os.environ | {"DEEPAGENTS_HOME": str(tmp_path)},
            cwd=tmp_path,
        )
        eventually(lambda: not client.list_sessions())
    seen = json.loads(printed.splitlines()[-1])
    assert seen == {"working_dir": "/workspace", "region": "eu", "note": "kept", "deleted": True}
