"""Turns a tool into source and state."""


def package_tool(name, tool, description):
    raise NotImplementedError
