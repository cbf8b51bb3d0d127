"""An MCP server with five tools for each of twenty kinds of record. Its argument: how many invoices."""

from __future__ import annotations

import random
import sys
from typing import Any

import anyio
from mcp import types
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server

PAGE = 100
KINDS = {
    "invoice": "customer_id status cents due_date currency",
    "customer": "name email phone country",
    "payment": "invoice_id cents method paid_date",
    "refund": "payment_id cents reason status",
    "quote": "customer_id cents expiry_date status",
    "order": "customer_id product_id quantity status",
    "product": "name category cents description",
    "supplier": "name email country terms",
    "shipment": "order_id carrier tracking_code status",
    "warehouse": "name address country manager_id",
    "ticket": "customer_id subject priority status",
    "comment": "ticket_id author_id text created_date",
    "employee": "name email team_id role",
    "team": "name lead_id purpose location",
    "project": "name team_id due_date status",
    "task": "project_id title assignee_id status",
    "meeting": "title start_date room organizer_id",
    "document": "title folder owner_id text",
    "expense": "employee_id cents category status",
    "contract": "customer_id start_date end_date status",
}


def shape(properties: dict[str, Any], required: list[str]) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": required}


def tools_of(kind: str) -> list[types.Tool]:
    def field(name: str) -> dict[str, str]:
        is_number = name.endswith(("id", "cents", "quantity"))
        about = f"The {kind}'s {name.replace('_', ' ')}."
        return {"type": "integer" if is_number else "string", "description": about}

    key, fields = {"id": field("id")}, {name: field(name) for name in KINDS[kind].split()}
    record = shape(key | fields, [*key, *fields])
    number = {"page": {"type": "integer", "default": 1, "description": f"Each page has {PAGE} records."}}
    page = shape(
        {"items": {"type": "array", "items": record}, "pages": {"type": "integer"}}, ["items", "pages"]
    )
    verbs = [
        (f"list_{kind}s", f"List the {kind}s whose fields have the given values.", fields | number, [], page),
        (f"get_{kind}", f"Get one {kind} by its id.", key, ["id"], record),
        (f"create_{kind}", f"Create a new {kind}, and return it.", fields, [*fields], record),
        (f"update_{kind}", f"Change the given fields of one {kind}.", key | fields, ["id"], record),
        (f"delete_{kind}", f"Delete one {kind}. This cannot be undone.", key, ["id"], record),
    ]
    return [
        types.Tool(name=name, description=about, inputSchema=shape(given, required), outputSchema=result)
        for name, about, given, required, result in verbs
    ]


async def serve(count: int) -> None:
    server, chance = Server("office"), random.Random(1)
    rest = {"status": "overdue", "due_date": "2026-03-01", "currency": "EUR"}
    invoices = [
        {"id": n, "customer_id": chance.randrange(40), "cents": chance.randrange(1000, 900_000), **rest}
        for n in range(count)
    ]

    @server.list_tools()
    async def list_tools() -> list[types.Tool]:
        return [tool for kind in KINDS for tool in tools_of(kind)]

    @server.call_tool()
    async def call_tool(name: str, given: dict[str, Any]) -> dict[str, Any]:
        """Only the two tools that the task needs do anything."""
        if name == "list_invoices":
            start = (given.get("page", 1) - 1) * PAGE
            return {"items": invoices[start : start + PAGE], "pages": -(-count // PAGE)}
        if name == "get_customer":
            n = given["id"]
            return {
                "id": n,
                "name": f"Customer {n}",
                "email": f"c{n}@example.com",
                "phone": "",
                "country": "FR",
            }
        raise NotImplementedError(name)

    async with stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options())


if __name__ == "__main__":
    anyio.run(serve, int(sys.argv[1]))
