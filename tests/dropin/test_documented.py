"""Programs in the shapes of smolagents' documentation give the same result with either import."""

import json

import pytest
import smolagents
from PIL import Image
from smolagents import ChatMessageStreamDelta, Tool, tool

import sandgate
from sandgate_conformance.scripted import ScriptedModel
from tests.dropin.calling_model import CallingModel

pytestmark = pytest.mark.slow


class Streaming(ScriptedModel):
    def generate_stream(self, messages, **options):
        for line in self.generate(messages).content.splitlines(keepends=True):
            yield ChatMessageStreamDelta(line)


def guided_tour(make):
    """Authorized imports, arguments, a plan, streamed output, a checked answer and a second run."""
    model = Streaming(
        "A plan.",
        "from fractions import Fraction\nhalf = Fraction(sum(prices), 2)\nfinal_answer('soon')",
        "final_answer(int(half))",
        "Another plan.",
        "final_answer(int(half) + 1)",
    )
    with make(
        [],
        model,
        additional_authorized_imports=["fractions"],
        planning_interval=3,
        stream_outputs=True,
        final_answer_checks=[lambda answer, memory, agent: isinstance(answer, int)],
    ) as agent:
        first = agent.run("Halve the total.", additional_args={"prices": [4, 6]}, return_full_result=True)
        return first.output, first.state, agent.run("Add one.", reset=False)


def retrieval(make):
    from langchain_core.documents import Document
    from langchain_core.embeddings import DeterministicFakeEmbedding
    from langchain_core.vectorstores import InMemoryVectorStore

    class Retriever(Tool):
        name = "retriever"
        description = "Finds notes."
        inputs = {"query": {"type": "string", "description": "What to find."}}
        output_type = "array"

        def __init__(self, notes):
            super().__init__()
            self.store = InMemoryVectorStore.from_documents(notes, DeterministicFakeEmbedding(size=16))

        def forward(self, query):
            return self.store.similarity_search(query, k=1)

    notes = [Document(text, metadata={"row": row}) for row, text in enumerate(["tides", "winds"])]
    model = ScriptedModel("found = retriever('winds')[0]\nfinal_answer([found.page_content, found.metadata])")
    with make([Retriever(notes)], model, max_steps=4) as agent:
        return agent.run("Find it.")


def text_to_sql(make):
    import sqlalchemy

    # One connection for all threads, since the local executor calls tools from a thread of its own.
    engine = sqlalchemy.create_engine(
        "sqlite://", poolclass=sqlalchemy.StaticPool, connect_args={"check_same_thread": False}
    )
    with engine.begin() as connection:
        connection.exec_driver_sql(
            "CREATE TABLE bills AS SELECT 'a' AS guest, 9 AS total UNION SELECT 'b', 12"
        )

    @tool
    def run_sql(query: str) -> list:
        """Query the bills.

        Args:
            query: SQL.
        """
        with engine.connect() as connection:
            return connection.execute(sqlalchemy.text(query)).all()

    model = ScriptedModel(
        "run_sql('SELECT * FROM bill')",
        "final_answer(run_sql('SELECT * FROM bills ORDER BY total DESC')[0].guest)",
    )
    with make([run_sql], model) as agent:
        return agent.run("Who paid most?"), "no such table" in str(agent.memory.steps[1].error)


def multi_agent(make):
    visited = []

    @tool
    def visit(url: str) -> str:
        """Read a page.

        Args:
            url: Its address.
        """
        visited.append(url)
        return "41"

    calls = CallingModel(("visit", {"url": "page"}), ("final_answer", json.dumps({"answer": "41"})))
    reader = smolagents.ToolCallingAgent([visit], calls, name="reader", description="Reads pages.")
    model = ScriptedModel("final_answer(int(reader(task='Read it.').split()[-1]) + 1)")
    with make([], model, managed_agents=[reader], additional_authorized_imports=["time"]) as agent:
        return agent.run("Add one."), visited


def memory_and_browser(make):
    """A callback edits the memory with pictures of a live object on the host, which tools drive."""
    window = {"width": 1}

    @tool
    def widen(pixels: int) -> None:
        """Widen the window.

        Args:
            pixels: By how much.
        """
        window["width"] += pixels

    def photograph(step, agent):
        for earlier in agent.memory.steps[1:]:
            earlier.observations_images = None
        step.observations_images = [Image.new("RGB", (window["width"], 1))]

    with make(
        [widen], ScriptedModel("widen(2)", "final_answer(widen(4))"), step_callbacks=[photograph]
    ) as agent:
        agent.run("Widen it.")
        agent.replay()
        return [[image.width for image in step.observations_images or ()] for step in agent.memory.steps[1:]]


@pytest.mark.parametrize(
    ("program", "result"),
    [
        (guided_tour, (5, "success", 6)),
        (retrieval, ["winds", {"row": 1}]),
        (text_to_sql, ("b", True)),
        (multi_agent, (42, ["page"])),
        (memory_and_browser, [[], [7]]),
    ],
)
def test_only_the_import_changes(program, result):
    assert program(sandgate.CodeAgent) == result
    assert program(smolagents.CodeAgent) == result
