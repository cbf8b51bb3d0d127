import json
import os
import runpy
import sys

import pytest
import smolagents
from smolagents import InferenceClientModel, ToolCallingAgent

from executor_server.auth.tokens import TokenFile
from sandgate import CodeAgent, SandboxExecutor, errors
from sandgate.adapters.smolagents.saved.saving import savable
from sandgate_conformance.scripted import ScriptedModel
from tests.dropin.probes import PLACE, place, sessions

WHERE = f"final_answer([{PLACE}, place()])"


def text_under(folder):
    return "".join(path.read_text() for path in folder.rglob("*") if path.is_file())


@pytest.mark.slow
def test_a_team_reloads_sandboxed_with_its_tools_where_they_were(build, executor_type, tmp_path):
    plain = smolagents.CodeAgent([place], ScriptedModel(), name="plain", description="Helps.")
    own = build(tools=[place], name="own", description="Helps.")
    caller = ToolCallingAgent([], ScriptedModel(), name="caller", description="Helps.", managed_agents=[own])
    agent = build(
        tools=[place], managed_agents=[plain, caller], executor_type=executor_type, observe_images=True
    )
    agent.save(tmp_path)
    listed = (tmp_path / "requirements.txt").read_text().splitlines()
    assert "sandgate" not in listed and any(line.startswith("# sandgate is on no index") for line in listed)

    with CodeAgent.from_folder(tmp_path, model=ScriptedModel(*[WHERE] * 3)) as loaded:
        team = [loaded, loaded.managed_agents["plain"], loaded.managed_agents["caller"].managed_agents["own"]]
        places = [member.run("go") for member in reversed(team)]
        assert places == [["sandbox", "host"], ["sandbox", "host"], ["sandbox", "sandbox"]]
        profiles = [sessions()[member.python_executor.session_id].profile for member in team]
        assert profiles == [executor_type, executor_type, "wasm"] and loaded.observe_images
        assert loaded.to_dict()["executor_kwargs"] == agent.to_dict()["executor_kwargs"]


@pytest.mark.slow
def test_no_token_is_saved(build, serve, tmp_path):
    tokens = TokenFile(tmp_path / "tokens.json")
    _, secret = tokens.add("team", admin=False, note="")
    server = serve(f'tokens_file = "{tokens.path}"')
    connection = {"server": server.address, "token": secret}
    member = build(name="member", description="Helps.", executor_kwargs=connection)
    agent = build(executor=SandboxExecutor(**connection, timeout=41), managed_agents=[member])
    with pytest.warns(UserWarning, match="not saved: token"):
        agent.save(tmp_path / "saved")
        saved = json.dumps(agent.to_dict())
    assert server.address in saved and secret not in saved + text_under(tmp_path / "saved")
    assert member.executor_kwargs["token"] == secret
    agent.cleanup()

    model = ScriptedModel("final_answer(member(task='go'))", "final_answer(7)")
    with pytest.raises(errors.AuthenticationError):
        CodeAgent.from_dict(json.loads(saved), model=model)
    with CodeAgent.from_dict(json.loads(saved), model=model, executor_kwargs={"token": secret}) as loaded:
        assert loaded.run("go").endswith("7") and "41 seconds" in loaded.system_prompt


def test_secrets_and_live_objects_are_left_out_at_any_depth():
    left_out = []
    options = {
        "api_key": "k",
        "envs": {"A": "k"},
        "on_output": print,
        "container_run_kwargs": {"environment": ["A=k"], "mem_limit": "1g"},
        "backend_options": {"token_id": "k", "token_secret": "k", "environment": "staging"},
        "files": {"key": "key.txt"},
    }
    assert savable(options, left_out) == {
        "container_run_kwargs": {"mem_limit": "1g"},
        "backend_options": {"environment": "staging"},
        "files": {"key": "key.txt"},
    }
    assert len(left_out) == 6
    assert savable({"create_kwargs": {"outbound_policy": object()}}, [])["network"] is False


def test_a_secret_inside_a_list_is_left_out():
    left_out = []
    containers = [{"name": "sandbox", "env": [{"name": "API_TOKEN", "value": "k"}]}]
    options = {"spec": {"containers": containers, "tolerations": [{"effect": "NoSchedule"}]}}
    assert savable(options, left_out) == {"spec": {"tolerations": [{"effect": "NoSchedule"}]}}
    assert left_out == ["spec.containers"]


def test_a_backend_that_is_not_an_executor_type_keeps_its_network_closed(build, docker):
    agent = build(executor_kwargs={"backend": docker})
    with SandboxExecutor(docker) as executor:
        closed = executor.instructions
    with CodeAgent.from_dict(agent.to_dict(), model=ScriptedModel()) as loaded:
        assert agent.python_executor.instructions == loaded.python_executor.instructions == closed
    assert build(executor_type=docker).python_executor.instructions != closed


@pytest.mark.parametrize(
    ("before", "narrowed"),
    [("e2b", {"allow_internet_access": False}), ("modal", {"create_kwargs": {"cidr_allowlist": []}})],
)
def test_a_closed_network_stays_closed_under_another_executor_type(build, docker, before, narrowed):
    saved = build().to_dict() | {"executor_type": before, "executor_kwargs": narrowed}
    with CodeAgent.from_dict(saved, model=ScriptedModel(), executor_type=docker) as loaded:
        assert loaded.executor_kwargs["network"] is False


def test_what_smolagents_saved_as_local_reloads_in_a_sandbox():
    saved = smolagents.CodeAgent([place], ScriptedModel(), verbosity_level=-1).to_dict()
    with CodeAgent.from_dict(saved, model=ScriptedModel(WHERE)) as loaded:
        assert loaded.run("go") == ["sandbox", "host"]
    local = CodeAgent.from_dict(saved, model=ScriptedModel(), executor_type="local")
    assert isinstance(local.python_executor, smolagents.LocalPythonExecutor)


@pytest.mark.slow
def test_neither_the_saved_app_nor_smolagents_loader_runs_code_on_the_host(tmp_path, monkeypatch):
    # No call is made to this model.
    with CodeAgent([place], InferenceClientModel("http://127.0.0.1:9", token="none"), name="saved") as agent:
        agent.save(tmp_path)
    with pytest.raises(ValueError, match="Unsupported executor type"):
        smolagents.CodeAgent.from_folder(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    try:
        with runpy.run_path(os.fspath(tmp_path / "app.py"))["agent_saved"] as app:
            app.model = ScriptedModel(WHERE)
            assert app.run("go") == ["sandbox", "host"]
    finally:
        for name in [name for name in sys.modules if name.partition(".")[0] == "tools"]:
            del sys.modules[name]
