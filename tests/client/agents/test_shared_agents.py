"""A managed agent that has, or had, more than one manager."""

import concurrent.futures
import threading

import pytest
from smolagents import PythonInterpreterTool, ToolCallingAgent

from sandgate import SandboxExecutor, StepFailedError
from tests.client.agents.members import host_tool, member

pytestmark = pytest.mark.slow

NETWORK = "final_answer(rule())"


def network_of(executor):
    return "open" if "reach the internet" in executor.instructions else "closed"


@pytest.mark.parametrize("deep", [False, True])
def test_it_works_under_the_rules_of_the_manager_that_calls_it(manager, deep):
    rule = host_tool(
        "rule", lambda: f"{network_of(agent.python_executor)} {agent.python_executor.session_id}"
    )
    helper = agent = member(*[NETWORK] * 3, name="inner" if deep else "helper", tools=[rule])
    if deep:
        helper = member(*["final_answer(inner(task='go'))"] * 3, managed_agents=[agent])
    online, offline = manager(helper, network=True), manager(helper)
    said = [each("helper(task='go')").output.split()[-2:] for each in (offline, online, offline)]
    assert [rule for rule, _ in said] == ["closed", "open", "closed"]
    assert said[0] == said[2] and said[0][1] != said[1][1]


def test_so_does_an_interpreter_tool(manager):
    class Caller(ToolCallingAgent):
        def __call__(self):
            return network_of(self.tools["python_interpreter"].python_evaluator.executor)

    helper = member(kind=Caller, tools=[PythonInterpreterTool()])
    online, offline = manager(helper, network=True), manager(helper)
    assert [each("helper()").output for each in (offline, online)] == ["closed", "open"]


def test_it_works_for_one_manager_at_a_time(manager):
    working, go_on, asked = threading.Event(), threading.Event(), threading.Semaphore(0)

    def rule():
        working.set()
        go_on.wait(60)
        return network_of(helper.python_executor)

    helper = member(NETWORK, NETWORK, tools=[host_tool("rule", rule)])
    online, offline = manager(helper, network=True), manager(helper, on_output=lambda _: asked.release())
    call = "print('asking', end='', flush=True); helper(task='go')"
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        try:
            first = pool.submit(online, call)
            assert working.wait(60)
            # An interrupt ends the wait, and spares the work for the other manager.
            stopped = pool.submit(offline, call)
            assert asked.acquire(timeout=60)
            threading.Timer(0.3, offline.interrupt).start()
            with pytest.raises(StepFailedError, match=r"(?i)interrupt"):
                stopped.result(60)
            second = pool.submit(offline, call)
            assert asked.acquire(timeout=60)
        finally:
            go_on.set()
        assert [job.result(60).output.split()[-1] for job in (first, second)] == ["open", "closed"]


@pytest.mark.parametrize("still_a_tool", [False, True])
def test_an_interrupt_spares_an_agent_that_the_step_is_not_waiting_for(manager, still_a_tool):
    code = "stop()\nimport time; time.sleep(0.3)"
    helper = member(code, "final_answer('went on')", tools=[host_tool("stop", lambda: former.interrupt())])
    former = manager(helper)
    if not still_a_tool:
        former.send_tools({})
    assert helper.run("go") == "went on" and helper.memory.steps[1].error is None


def test_it_goes_back_to_its_first_manager_after_a_call(manager):
    helper = member(NETWORK, NETWORK, tools=[host_tool("rule", lambda: network_of(helper.python_executor))])
    manager(helper)
    assert manager(helper, network=True)("helper(task='go')").output.split()[-1] == "open"
    assert helper.run("go") == "closed"


def test_two_managers_in_one_chain_of_calls_do_not_wait_for_each_other(manager, server):
    class Router(ToolCallingAgent):
        def __call__(self):
            return self.managed_agents["lead"].run("go")

    leaf = member("final_answer(42)", name="leaf")
    with SandboxExecutor("process", server=server.address) as own:
        lead = member("final_answer(leaf(task='go'))", name="lead", managed_agents=[leaf], executor=own)
        assert "42" in manager(member(kind=Router, managed_agents=[lead, leaf]))("helper()").output


def test_an_interrupt_ends_the_run_of_an_agent_that_a_tool_calls(manager):
    helper = member("print('busy')\nwhile True: pass", "final_answer('went on')")
    executor = manager(helper, on_output=lambda text: executor.interrupt())
    executor.send_tools({"helper": helper, "ask": lambda task: helper.run(task)})
    with pytest.raises(StepFailedError, match=r"(?i)interrupt"):
        executor("ask('spin')")
    assert helper.model.remaining == ["final_answer('went on')"]
