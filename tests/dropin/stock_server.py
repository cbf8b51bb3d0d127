"""An MCP server, on stdio."""

from mcp.server.fastmcp import FastMCP

server = FastMCP("stock", log_level="ERROR")
stock = {"bolts": 5}


@server.tool()
def take(item: str, count: int) -> int:
    """Take items from the stock, and return how many are left."""
    stock[item] -= count
    return stock[item]


if __name__ == "__main__":
    server.run()
