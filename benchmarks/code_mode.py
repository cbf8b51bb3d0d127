"""The tokens of one task among 100 tools, with and without code mode. It needs `tokenizers` 1.x.

A script stands in for the model. The servers, the client and the sandbox are real.
"""

from __future__ import annotations

import ast
import asyncio
import json
import os
import sys
import tempfile
from collections import Counter
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from mcp import ClientSession, StdioServerParameters, stdio_client
from tokenizers import Tokenizer

from benchmarks.support.measuring import heading, row

TASK = "Which three customers owe the most on overdue invoices? Give their email addresses."
SIZES = (10, 300)
CODE = """import asyncio, collections
first = office.list_invoices(status="overdue")
pages = range(2, first["pages"] + 1)
rest = await asyncio.gather(*[office.list_invoices(status="overdue", page=n) for n in pages])
owed = collections.Counter()
for page in [first, *rest]:
    for invoice in page["items"]:
        owed[invoice["customer_id"]] += invoice["cents"]
[office.get_customer(id)["email"] for id, _ in owed.most_common(3)]"""

tokenizer = Tokenizer.from_pretrained("openai-community/gpt2").compile()


def tokens(value: object) -> int:
    text = value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
    return len(tokenizer.encode(text).ids)


class Conversation:
    def __init__(self, session: ClientSession, definitions: int) -> None:
        self._session, self.definitions = session, definitions
        self.calls = self.results = self.read = self.turns = 0

    @property
    def context(self) -> int:
        return tokens(TASK) + self.definitions + self.calls + self.results

    async def turn(self, name: str = "", *arguments: dict[str, Any]) -> list[Any]:
        """The model reads all that came before, and makes these calls together."""
        self.read += self.context
        self.turns += 1
        values = []
        for each in arguments:
            result = await self._session.call_tool(name, each)
            assert not result.isError, result
            values.append(result.structuredContent or result.content[0].text)
            self.calls += tokens({"name": name, "arguments": each})
            self.results += tokens(values[-1])
        return values


async def directly(talk: Conversation) -> list[str]:
    pages = await talk.turn("list_invoices", {"status": "overdue"})
    if more := [{"status": "overdue", "page": n} for n in range(2, pages[0]["pages"] + 1)]:
        pages += await talk.turn("list_invoices", *more)
    owed: Counter[int] = Counter()
    for invoice in (each for page in pages for each in page["items"]):
        owed[invoice["customer_id"]] += invoice["cents"]
    customers = await talk.turn("get_customer", *({"id": number} for number, _ in owed.most_common(3)))
    return [each["email"] for each in customers]


async def by_code(talk: Conversation) -> list[str]:
    needed = ["office.list_invoices", "office.get_customer"]
    found = await talk.turn(
        "search_tools", {"query": "list overdue invoices"}, {"query": "get customer email"}
    )
    assert all(name in text for name, text in zip(needed, found, strict=True)), found
    await talk.turn("describe_tools", {"names": needed})
    [answer] = await talk.turn("run_python", {"code": CODE})
    return ast.literal_eval(answer)


async def measure(
    arguments: list[str], solve: Callable[[Conversation], Awaitable[list[str]]]
) -> tuple[Conversation, list[str]]:
    program = StdioServerParameters(command=sys.executable, args=arguments, env=dict(os.environ))
    async with stdio_client(program) as streams, ClientSession(*streams) as session:
        await session.initialize()
        # What clients give a model. They leave out the output schemas.
        shown = {"name", "description", "inputSchema"}
        tools = [each.model_dump(include=shown) for each in (await session.list_tools()).tools]
        talk = Conversation(session, tokens(tools))
        answer = await solve(talk)
        await talk.turn()
        return talk, answer


async def main(folder: Path) -> None:
    columns = ("Definitions", "Calls", "Results", "Last context", "Turns", "Read in all turns", "Saved")
    heading("Tokens of one task among 100 tools", "In tokens", *columns)
    for size in SIZES:
        office = [str(Path(__file__).parent / "support/office_server.py"), str(size)]
        file = folder / "servers.json"
        file.write_text(json.dumps({"mcpServers": {"office": {"command": sys.executable, "args": office}}}))
        plain, expected = await measure(office, directly)
        coded, answer = await measure(
            ["-m", "sandgate", "mcp", "--backend", "auto", "--servers", str(file)], by_code
        )
        assert answer == expected, (answer, expected)
        for way, talk in (("direct calls", plain), ("code mode", coded)):
            figures = (talk.definitions, talk.calls, talk.results, talk.context, talk.turns, talk.read)
            saved = "" if talk is plain else f"{1 - talk.read / plain.read:.0%}"
            row(f"{size} invoices, {way}", *(f"{each:,}" for each in figures), saved)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as made:
        asyncio.run(main(Path(made)))
