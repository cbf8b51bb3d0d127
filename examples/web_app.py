"""An async web application that gives each request an agent and a sandbox of its own.

pip install starlette uvicorn
python examples/web_app.py    # with HF_TOKEN set
curl localhost:8000/ask --json '{"task": "What is the 30th prime?"}'
"""

import logging
from collections.abc import Callable

import anyio
import uvicorn
from smolagents import AgentError, InferenceClientModel, Model
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route

from sandgate import CodeAgent, SandgateError

MAX_SANDBOXES = 8


def create_app(make_model: Callable[[], Model]) -> Starlette:
    limiter = anyio.CapacityLimiter(MAX_SANDBOXES)

    def answer(task: str) -> str:
        with CodeAgent([], make_model(), max_steps=8, verbosity_level=0) as agent:
            return str(agent.run(task))

    async def ask(request: Request) -> JSONResponse:
        try:
            task = (await request.json())["task"]
        except (ValueError, KeyError, TypeError):
            task = None
        if not isinstance(task, str):
            return JSONResponse({"error": 'Send JSON such as {"task": "..."}.'}, 400)
        try:
            # Making an agent blocks, as running it does, so both happen on a worker thread.
            return JSONResponse({"answer": await anyio.to_thread.run_sync(answer, task, limiter=limiter)})
        except (SandgateError, AgentError):
            logging.exception("A run failed")
            return JSONResponse({"error": "The agent could not run. Try again later."}, 503)

    return Starlette(routes=[Route("/ask", ask, methods=["POST"])])


if __name__ == "__main__":
    uvicorn.run(create_app(InferenceClientModel), host="127.0.0.1", port=8000)
