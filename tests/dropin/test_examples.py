"""The programs in examples/, with a scripted model."""

import asyncio
import collections
import csv
import runpy
import threading

import httpx
import pytest
from PIL import Image

from sandgate_conformance.scripted import ScriptedModel
from tests.dropin.probes import sessions
from tests.services import ROOT

pytestmark = pytest.mark.slow

ORDERS = list(csv.DictReader((ROOT / "examples/orders.csv").read_text().splitlines()))
PAID = collections.Counter(order["region"] for order in ORDERS if order["status"] == "paid")


def example(name):
    return runpy.run_path(str(ROOT / "examples" / name))


@pytest.mark.long
def test_text_to_sql():
    model = ScriptedModel(
        "query('DELETE FROM orders')",
        "final_answer(dict(query(\"SELECT region, count(*) FROM orders WHERE status = 'paid' GROUP BY 1\")))",
    )
    assert example("text_to_sql.py")["main"](model) == PAID
    assert "not authorized" in str(model.prompts[-1])


@pytest.mark.long
def test_retrieval():
    model = ScriptedModel("best = search_docs('Podman, gVisor?')[0]\nfinal_answer([best.page, best.text])")
    page, text = example("retrieval.py")["main"](model)
    assert "Podman" in text and text in (ROOT / "docs" / page).read_text(encoding="utf-8")


def test_team():
    model = ScriptedModel(
        "import os\nassert not os.path.exists('orders.csv')\nreport = clerk(task='Count the paid, and all.')",
        "import csv\nrows = list(csv.DictReader(open('orders.csv')))\n"
        "final_answer(f\"{sum(row['status'] == 'paid' for row in rows)} {len(rows)}\")",
        "paid, total = map(int, report.split()[-2:])\nfinal_answer(100 * paid / total)",
    )
    assert example("team.py")["main"](model) == 100 * PAID.total() / len(ORDERS)


@pytest.mark.long
def test_plot(docker, tmp_path):
    model = ScriptedModel(
        "import pandas as pd, matplotlib.pyplot as plt\norders = pd.read_csv('orders.csv')\n"
        "figure = orders[orders.status == 'paid'].region.value_counts().plot.bar().figure\nplt.show()",
        "figure.savefig('orders.png')\nfinal_answer(figure)",
    )
    answer = example("plot.py")["main"](model, tmp_path)
    (seen,) = [part["image"] for message in model.prompts[1] for part in message.content if "image" in part]
    with Image.open(tmp_path / "orders.png") as saved:
        for image in (seen, saved, answer.to_raw()):
            # Bars, in matplotlib's first colour.
            assert (31, 119, 180) in [colour for _, colour in image.convert("RGB").getcolors(1 << 20)]


async def test_web_app():
    together = threading.Barrier(3, timeout=200)

    class Echo(ScriptedModel):
        def generate(self, messages, **options):
            together.wait()
            word = messages[1].content[0]["text"].split()[-1]
            self.remaining = [f"open({word!r}, 'w').close()"]
            if self.prompts:
                self.remaining = ["import glob\nfinal_answer(' '.join(glob.glob('*')))"]
            return super().generate(messages)

    before = set(sessions())
    transport = httpx.ASGITransport(example("web_app.py")["create_app"](Echo))
    async with httpx.AsyncClient(transport=transport, base_url="http://app") as client:
        replies = await asyncio.gather(*(client.post("/ask", json={"task": word}) for word in "abc"))
        assert [reply.json() for reply in replies] == [{"answer": word} for word in "abc"]
        assert (await client.post("/ask", content=b"[")).status_code == 400
    assert set(sessions()) <= before


def test_coding_agent(arguments_for, tmp_path):
    program = example("coding_agent.py")
    repository = program["make_repository"](tmp_path)
    model = ScriptedModel(
        "print(run_command('pytest -q'))",
        "edit_file('shop.py', 'count > 10', 'count >= 10')\nprint(run_command('pytest -q; git status -s'))",
        "final_answer(run_command('./serve > serve.log 2>&1 &'))",
    )
    price, diff = program["main"](model, repository, arguments_for("native")["backend"])
    assert "1 failed, 1 passed" in str(model.prompts[1]) and "2 passed" in str(model.prompts[2])
    assert (
        price == 2250 and program["git"](repository, "status", "--porcelain", "--ignored") == " M shop.py\n"
    )
    assert [line for line in diff.splitlines() if line[:2] in ("+ ", "- ") or "mode" in line] == [
        "-    return cents * 9 // 10 if count > 10 else cents",
        "+    return cents * 9 // 10 if count >= 10 else cents",
    ]


def test_out_of_memory(arguments_for):
    model = ScriptedModel(
        "readings = fetch_readings()",
        # Shared memory is past the reach of MemoryError, so the sandbox is killed.
        "import mmap\nlow = 'half done'\npairs = mmap.mmap(-1, 1 << 30)\n"
        "for _ in range(1024): pairs.write(bytes(1 << 20))",
        "assert 'low' not in dir()\nfinal_answer(max(readings) - min(readings))",
    )
    readings = [number * 7919 % 100_003 for number in range(50_000)]
    answer, fetches = example("out_of_memory.py")["main"](model, arguments_for("native")["backend"])
    assert (answer, fetches) == (max(readings) - min(readings), 1)
    assert "memory limit" in str(model.prompts[2][-1])


@pytest.mark.long
def test_best_of_four(arguments_for):
    nearest = (
        "left, route[:] = route[1:], route[:1]\nwhile left:\n"
        "    left.sort(key=lambda town: math.dist(town, route[-1]))\n    route.append(left.pop(0))"
    )
    models = map(ScriptedModel, ["route.sort()", "route.clear()", nearest, "import os\nos._exit(1)"])
    program = example("best_of_four.py")
    best, towns = program["main"](lambda: next(models), arguments_for("native")["backend"]), program["TOWNS"]
    assert sorted(best) == sorted(towns) and program["length"](best) < program["length"](sorted(towns))
