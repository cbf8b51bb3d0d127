"""The tools through which a model writes a file treat a link as `open` does."""

import pytest

from sandgate import workspace_tools
from sandgate.cli.mcp.tools import SandboxTools
from tests.files.trees import read


@pytest.fixture(params=["mcp", "smolagents"])
def writer_for(request):
    if request.param == "mcp":
        return lambda box: SandboxTools(box, allow_install=False).write_file
    return lambda box: next(tool for tool in workspace_tools(box) if tool.name == "write_file")


def test_a_write_goes_through_a_link(writer_for, start, tmp_path):
    box = start(output_dir=tmp_path)
    write = writer_for(box)
    box.exec("echo old > real; ln -s real link; ln -s absent dangling")
    write("link", "new")
    write("dangling", "made")
    assert box.exec("test -L link && test -L dangling").exit_code == 0
    assert read(tmp_path) == {"real": "new", "absent": "made"}
