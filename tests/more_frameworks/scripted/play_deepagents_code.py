"""Opens sandboxes as `dcode --sandbox sandgate` does. It runs in the environment that has that command."""

import json
import sys

from deepagents_code.integrations.sandbox_factory import create_sandbox, get_default_working_dir
from deepagents_code.integrations.sandbox_provider import SandboxNotFoundError

seen = {"working_dir": get_default_working_dir("sandgate")}
with create_sandbox("sandgate", params={"server": sys.argv[1], "env": {"REGION": "eu"}}) as made:
    sandbox_id = made.id
    made.write(f"{seen['working_dir']}/note.txt", "kept")
    seen["region"] = made.execute("printf $REGION").output
    with create_sandbox("sandgate", sandbox_id=sandbox_id, params={"server": sys.argv[1]}) as attached:
        seen["note"] = attached.execute("cat note.txt").output
try:
    with create_sandbox("sandgate", sandbox_id=sandbox_id, params={"server": sys.argv[1]}):
        seen["deleted"] = False
except SandboxNotFoundError:
    seen["deleted"] = True
print(json.dumps(seen))
