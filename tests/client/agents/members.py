"""Scripted managed agents, and tools for them."""

from smolagents import CodeAgent, tool

from sandgate_conformance.scripted import ScriptedModel


def member(*snippets, name="helper", kind=CodeAgent, tools=(), **options):
    model = ScriptedModel(*snippets)
    return kind(list(tools), model, name=name, description="Helps.", verbosity_level=-1, **options)


def host_tool(name, function):
    @tool
    def made() -> str:
        """Runs on the host."""
        return function()

    made.name = name
    return made
