"""SandgateCodeExecutor under the real ADK runner, with a scripted model."""

import asyncio
import copy
import pickle
import threading

import pytest
from google.adk.agents import Agent
from google.adk.artifacts import InMemoryArtifactService
from google.adk.models import BaseLlm, LLMRegistry, LlmResponse
from google.adk.runners import Runner
from google.adk.sessions import InMemorySessionService
from google.genai import types

from sandgate import Client
from sandgate.adapters.adk import SandgateCodeExecutor
from sandgate.errors import UnknownOptionError

GONE = "Variables and files from earlier code are gone"


class Coder(BaseLlm):
    """Runs what the user says, or the code that `script` has for it, and then repeats the result."""

    model: str = "coder"
    script: dict = {}

    async def generate_content_async(self, llm_request, stream=False):
        text = llm_request.contents[-1].parts[0].text
        reply = text if "tool_output" in text else f"```python\n{self.script.get(text, text)}\n```"
        yield LlmResponse(content=types.ModelContent(reply))


class Chat:
    def __init__(self, executor, artifacts=True):
        self.executor = executor
        self.runner = Runner(
            app_name="app",
            agent=Agent(name="coder", model=Coder(), code_executor=executor),
            session_service=InMemorySessionService(),
            artifact_service=InMemoryArtifactService() if artifacts else None,
            auto_create_session=True,
        )

    async def say(self, code, user="ann", attached=(), **options):
        """The last result. `saved` then has the turn's artifacts."""
        where = {"user_id": user, "session_id": "chat"}
        message = types.UserContent([types.Part(text=code), *attached])
        events = [event async for event in self.runner.run_async(new_message=message, **where, **options)]
        self.saved = {}
        for name in (name for event in events for name in event.actions.artifact_delta):
            part = await self.runner.artifact_service.load_artifact(app_name="app", filename=name, **where)
            self.saved[name] = part.inline_data.mime_type, part.inline_data.data
        parts = [part for event in events if event.content for part in event.content.parts]
        results = [part.code_execution_result for part in parts if part.code_execution_result]
        return results[-1] if results else None


@pytest.fixture
def chat_with(server, sessions):
    made = []

    def make(artifacts=True, **options):
        made.append(SandgateCodeExecutor(server=server, **options))
        return Chat(made[-1], artifacts)

    yield make
    for executor in made:
        executor.close()


def test_the_program_in_the_docs(first_program, monkeypatch, capsys):
    script = {
        "Make a list of the first 100 squares.": "squares = [n * n for n in range(1, 101)]",
        "What is their sum?": "print(sum(squares))",
    }
    monkeypatch.setattr(LLMRegistry, "new_llm", lambda name: Coder(script=script))
    exec(first_program("adk"), {})
    assert "338350" in capsys.readouterr().out


async def test_state_lasts_between_turns_and_users_share_none(chat_with):
    chat = chat_with(tools={"price": lambda item: 21})
    await chat.say("x = price('tea')")
    assert (await chat.say("print(x * 2)")).output == "Code execution result:\n42\n"
    failed = await chat.say("print('so far'); x", user="bob")
    assert failed.outcome == types.Outcome.OUTCOME_FAILED
    assert "so far" in failed.output and "NameError" in failed.output and GONE not in failed.output


async def test_a_warning_is_not_a_failure_but_a_timeout_is(chat_with):
    chat = chat_with(timeout_seconds=1)
    warned = await chat.say("import warnings; warnings.warn('old'); print('fine')")
    assert warned.outcome == types.Outcome.OUTCOME_OK and "fine" in warned.output
    assert (await chat.say("time.sleep(600)")).outcome == types.Outcome.OUTCOME_FAILED


async def test_files_and_displays_become_artifacts_once_for_each_change(chat_with):
    chat = chat_with()
    await chat.say(
        "import os; os.mkdir('out'); open('out/a.bin', 'wb').write(b'\\xff'); open('b.txt', 'w').write('1')"
    )
    assert chat.saved == {"out/a.bin": ("application/octet-stream", b"\xff"), "b.txt": ("text/plain", b"1")}
    await chat.say("open('b.txt', 'w').write('2')")
    assert chat.saved == {"b.txt": ("text/plain", b"2")}
    await chat.say("class Page:\n    def _repr_html_(self): return '<p>'\ndisplay(Page())")
    assert list(chat.saved.values()) == [("text/html", b"<p>")]


async def test_the_model_hears_of_files_that_are_not_saved(chat_with):
    chat = chat_with()
    result = await chat.say("open('user:profile', 'w').close()")
    assert not chat.saved and "'user:profile'" in result.output
    result = await chat.say("for n in range(102): open(f'{n:03}', 'w').write('x')")
    assert len(chat.saved) == 100 and "2 of the files" in result.output


async def test_a_runner_with_no_artifact_service_can_write_files(chat_with):
    result = await chat_with(artifacts=False).say("open('a', 'w').write('abc')")
    assert result.outcome == types.Outcome.OUTCOME_OK


async def test_an_attachment_reaches_its_own_conversation_and_survives_a_crash(chat_with):
    chat = chat_with(optimize_data_file=True)
    table = types.Part.from_bytes(data="\ufeffdrink,n\r\nthé,2\r\nmilk,3\r\n".encode(), mime_type="text/csv")
    assert "Total rows: 2" in (await chat.say("Read this.", attached=[table])).output
    assert not chat.saved
    assert "['thé', 'milk']" in (await chat.say("list(data_1_2.drink)")).output
    await chat.say("open('data_1_2.csv', 'a').write('edited')")
    assert "edited" in (await chat.say("open('data_1_2.csv').read()")).output
    await chat.say("import os; os._exit(1)")
    assert "milk" in (await chat.say("open('data_1_2.csv').read()")).output
    assert "[]" in (await chat.say("import os; os.listdir()", user="bob")).output


async def test_a_stateless_executor_keeps_no_sandbox(chat_with, sessions):
    chat = chat_with(stateful=False)
    await chat.say("x = 1")
    assert not sessions()
    assert "NameError" in (await chat.say("x")).output


async def test_the_idlest_sandbox_ends_and_its_model_is_told_once(chat_with, sessions):
    chat = chat_with(max_sandboxes=2)
    for user in ("ann", "bob", "ann", "cy"):
        await chat.say("x = 1", user=user)
    assert len(sessions()) == 2
    assert (await chat.say("x")).outcome == types.Outcome.OUTCOME_OK
    assert GONE in (await chat.say("1", user="bob")).output
    assert GONE not in (await chat.say("1", user="bob")).output
    service = chat.runner.session_service
    chat.executor.release(await service.get_session(app_name="app", user_id="bob", session_id="chat"))
    assert len(sessions()) == 1


async def test_a_conversation_outlives_its_session_on_the_server(chat_with, server, sessions):
    chat = chat_with()
    await chat.say("x = 1")
    with Client(server) as client:
        client.delete_session(sessions()[0].id)
    assert GONE in (await chat.say("x")).output
    assert "42" in (await chat.say("6 * 7")).output


@pytest.mark.parametrize("how", ["cancel", "abort"])
async def test_ending_a_run_stops_its_code_and_keeps_the_variables(chat_with, how):
    started, signal = threading.Event(), asyncio.Event()
    chat = chat_with(tools={"started": started.set}, timeout=120)
    code = "x = 'stopped'; started(); time.sleep(100); x = 'finished'"
    turn = asyncio.create_task(chat.say(code, abort_signal=signal))
    assert await asyncio.to_thread(started.wait, 60)
    turn.cancel() if how == "cancel" else signal.set()
    await asyncio.wait([turn])
    assert "stopped" in (await chat.say("x")).output


async def test_a_copy_has_the_options_and_none_of_the_sandboxes(chat_with):
    chat = chat_with(env={"REGION": "eu"})
    await chat.say("x = 1")
    with pickle.loads(pickle.dumps(copy.deepcopy(chat.executor))) as other:
        result = await Chat(other).say("import os; print(os.environ['REGION'], 'x' in globals())")
    assert "eu False" in result.output


@pytest.mark.parametrize("name", ["output_dir", "session_id", "statefull"])
def test_options_that_cannot_work_are_refused(name):
    with pytest.raises(UnknownOptionError, match=name):
        SandgateCodeExecutor(**{name: "x"})
