"""Text-to-SQL on a live database. The connection stays in this process, and the sandbox gets only rows.

python examples/text_to_sql.py    # with HF_TOKEN set
"""

import contextlib
import csv
import sqlite3
from pathlib import Path
from typing import Any

from smolagents import InferenceClientModel, Model, Tool, tool

from sandgate import CodeAgent

TASK = "Which region has the most paid orders?"


def open_database() -> sqlite3.Connection:
    database = sqlite3.connect(":memory:")
    database.execute("CREATE TABLE orders (id INTEGER, date, region, currency, amount REAL, status)")
    with Path(__file__).with_name("orders.csv").open(newline="") as file, database:
        database.executemany("INSERT INTO orders VALUES (?, ?, ?, ?, ?, ?)", list(csv.reader(file))[1:])
    # The model writes the SQL and it runs on the host, where ATTACH could open any file. So it may only read.
    reading = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION)
    database.set_authorizer(
        lambda action, *_: sqlite3.SQLITE_OK if action in reading else sqlite3.SQLITE_DENY
    )
    return database


def query_tool(database: sqlite3.Connection) -> Tool:
    @tool
    def query(sql: str) -> list[Any]:
        """Return up to 200 rows from the SQLite table orders(id, date, region, currency, amount, status).

        Args:
            sql: One SELECT statement.
        """
        return database.execute(sql).fetchmany(200)

    return query


def main(model: Model) -> Any:
    with contextlib.closing(open_database()) as database, CodeAgent([query_tool(database)], model) as agent:
        return agent.run(TASK)


if __name__ == "__main__":
    print(main(InferenceClientModel()))
