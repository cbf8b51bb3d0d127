import csv
import http.server
import json
import os
import subprocess
import sys
import threading
from collections import Counter

import pytest

from examples import demo
from tests.services import ROOT

pytestmark = pytest.mark.slow


def right_answer():
    revenue = Counter()
    with (ROOT / "examples/orders.csv").open() as file:
        for order in csv.DictReader(file):
            euros = float(order["amount"]) * demo.EUROS_PER_UNIT[order["currency"]]
            revenue[order["region"]] += euros * (order["status"] == "paid")
    return f"Answer: {max(revenue, key=revenue.get)}, with {max(revenue.values()):,.2f} euros\n"


def run_demo(python=sys.executable, cwd=None, **settings):
    env = {
        name: value for name, value in os.environ.items() if not name.startswith(("SANDGATE_DEMO", "PYTHON"))
    }
    done = subprocess.run(
        [python, ROOT / "examples/demo.py"], env=env | settings, cwd=cwd, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_scripted_steps_are_named_as_such():
    printed = run_demo()
    assert printed.startswith("The steps are scripted") and printed.endswith(right_answer())


@pytest.mark.long
def test_a_configured_model_writes_the_steps():
    """A loopback stand-in for a chat API gives the model's replies."""
    requests = []

    class Chat(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            requests.append((self.headers["Authorization"], body))
            message = {"role": "assistant", "content": "<code>final_answer(euro_rate('GBP'))</code>"}
            usage = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": message}], "usage": usage}).encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Chat) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/v1"
        printed = run_demo(SANDGATE_DEMO_MODEL="tiny", SANDGATE_DEMO_URL=url, SANDGATE_DEMO_KEY="key")
        server.shutdown()
    ((authorization, body),) = requests
    assert printed.startswith("The steps are written by the model tiny") and printed.endswith(
        "Answer: 1.17\n"
    )
    assert (authorization, body["model"]) == ("Bearer key", "tiny") and "orders.csv" in str(
        body["messages"][0]
    )
