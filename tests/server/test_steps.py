"""What step.proto and service.proto promise about steps and the session's stream."""

import json
import time

import grpc
import pytest

from executor_api.v1 import step_pb2 as pb
from executor_api.v1.namespace_pb2 import Tool, ToolSource
from executor_api.v1.value_pb2 import Chunk, Chunked, Value, ValueOptions
from tests.server.wire import refused
from tests.services import eventually

ADD = Tool(name="add", parameters_schema='{"type": "object", "properties": {"a": {}, "b": {}}}')
SPIN = "print('started')\nwhile True: pass"


def test_result_has_value_text_and_logs(wire, session):
    result = wire.run(session, "print('hi')\n{'a': [1, 2.5, None]}")
    assert json.loads(result.value.json) == {"a": [1, 2.5, None]}
    assert (result.text, result.logs, result.step, result.generation) == (
        "{'a': [1, 2.5, None]}",
        "hi\n",
        1,
        1,
    )


def test_plain_json_has_no_tags(wire, session):
    result = wire.run(session, "(1, {2})", value_options=ValueOptions(plain_json=True))
    assert json.loads(result.value.json) == [1, [2]]


def test_failing_code_is_a_result_not_a_status(wire, session):
    error = wire.run(session, "1 / 0").error
    assert (error.kind, error.type) == (pb.STEP_ERROR_KIND_EXCEPTION, "ZeroDivisionError")


def test_a_repeated_number_gives_the_outcome_and_does_not_run_again(wire, session):
    wire.run(session, "n = 0", number=1)
    assert [wire.run(session, "n += 1", number=2).text for _ in range(3)] == ["1"] * 3
    for number in (1, 4):
        with refused("STEP_OUT_OF_ORDER") as status:
            wire.run(session, "n += 1", number=number)
        assert status.details.metadata["last_step"] == "2"
    assert wire.value(session, "n") == 1


@pytest.mark.parametrize(
    ("fields", "reason", "match"),
    [
        ({"code": "#" * (2**20 + 1)}, "LIMIT_EXCEEDED", "1 MiB"),
        ({"code": "é" * (2**19 + 1)}, "LIMIT_EXCEEDED", "1 MiB"),
        ({"code": "1", "max_log_chars": 500_001}, "LIMIT_EXCEEDED", "500,000"),
        ({"code": "1", "timeout_seconds": 0}, "INVALID_ARGUMENT", "timeout"),
        ({"code": "1", "timeout_seconds": float("nan")}, "INVALID_ARGUMENT", "timeout"),
        ({"code": "1", "generation": 7}, "SANDBOX_REPLACED", ""),
    ],
)
def test_a_step_that_cannot_start_takes_no_number(wire, session, fields, reason, match):
    with refused(reason, match):
        wire.run(session, **fields)
    assert wire.get(session).last_step == 0


def test_the_largest_step_and_result_fit_default_message_sizes(wire, session):
    code = "print('🙂' * 600_000)\nfinal_answer('🙂' * 262_000)\n#".encode()
    result = wire.run(session, code.ljust(2**20, b"x").decode(), max_log_chars=500_000)
    assert json.loads(result.value.json) == "🙂" * 262_000
    assert result.logs.count("🙂") == 499_999


def test_tools_get_named_arguments(wire, session):
    wire.send_tools(session, ADD)
    stream = wire.attach(session).step("add(1, b=2) + add(3, 4, 5)")
    first = stream.until("tool_call")
    second = stream.reply(first, 10).until("tool_call")
    assert json.loads(first.arguments.json) == {"a": 1, "b": 2}
    assert json.loads(second.arguments.json) == {"a": 3, "b": 4, "*": [5]}
    assert stream.reply(second, 20).until("result").text == "30"


def test_run_cannot_call_the_clients_tools_but_can_call_sent_ones(wire, session):
    wire.send_tools(session, ADD, Tool(name="neg", source=ToolSource(code="def f(n): return -n", entry="f")))
    assert "Attach" in wire.run(session, "add(1, 2)").error.message
    assert wire.value(session, "neg(2)") == -2


def test_large_values_cross_in_chunks(wire, session):
    wire.send_tools(session, ADD)
    stream = wire.attach(session).step("final_answer(add('x' * 3_000_000) + 'z')")

    def whole(value):
        data = b""
        while len(data) < value.chunked.json_size:
            data += stream.until("chunk").data
        return json.loads(data)

    call = stream.until("tool_call")
    assert whole(call.arguments) == {"a": "x" * 3_000_000}
    data = json.dumps("y" * 2_500_000).encode()
    value = Value(chunked=Chunked(json_size=len(data)))
    stream.send(tool_reply=pb.ToolReply(step=call.step, call_id=call.call_id, value=value))
    for start in range(0, len(data), 2**20):
        stream.send(chunk=Chunk(data=data[start : start + 2**20]))
    assert whole(stream.until("result").value) == "y" * 2_500_000 + "z"


def test_run_leaves_a_large_value_out(wire, session):
    result = wire.run(session, "final_answer('x' * 5_000_000)")
    assert result.is_final_answer and not result.HasField("value") and result.text.startswith("xxx")


def test_a_new_stream_fences_the_old_and_rejoins_its_tool_call(wire, session):
    wire.send_tools(session, ADD)
    old = wire.attach(session).step("print('before')\nadd(1, 2)", number=1)
    call = old.until("tool_call")
    new = wire.attach(session).send(rejoin=pb.Rejoin(step=1, generation=1))
    with refused("FENCED"):
        old.until("result")
    assert new.until("tool_call") == call
    result = new.reply(call, 3).until("result")
    assert (result.text, result.logs) == ("3", "before\n")
    assert new.send(rejoin=pb.Rejoin(step=1, generation=1)).until("result") == result


def test_a_step_outlives_its_stream(wire, session, tmp_path):
    go = tmp_path / "go"
    code = f"import os, time\nprint('a')\nwhile not os.path.exists({str(go)!r}): time.sleep(0.01)\n7"
    stream = wire.attach(session).step(code, stream_output=True)
    stream.until("output")
    stream.events.cancel()
    # This call follows the cancellation on the same connection.
    assert wire.get(session).running
    go.touch()
    eventually(lambda: not wire.get(session).running)
    assert wire.attach(session).send(rejoin=pb.Rejoin(step=1)).until("result").text == "7"


def test_a_number_with_another_key_is_refused(wire, session):
    assert wire.run(session, "1", number=1, key=5).text == wire.run(session, "2", number=1, key=5).text == "1"
    with refused("STEP_OUT_OF_ORDER", "another client's") as refusal:
        wire.run(session, "2", number=1, key=6)
    assert "taken" in refusal.details.metadata


def test_rejoining_a_step_that_never_started_says_so(wire, session):
    with refused("STEP_OUT_OF_ORDER") as status:
        wire.attach(session).send(rejoin=pb.Rejoin(step=1)).until("result")
    assert status.details.metadata["last_step"] == "0"


def test_half_close_ends_the_stream_after_the_step(wire, session):
    request = pb.AttachRequest(session_id=session.id, step=pb.Step(code="print(1)\n2", stream_output=True))
    events = list(wire.call("Attach", iter([request])))
    assert "".join(event.output.text for event in events) == "1\n" and events[-1].result.text == "2"


def test_late_interrupts_and_replies_are_dropped(wire, session):
    wire.send_tools(session, ADD)
    stream = wire.attach(session).step("add(1, 2)")
    first = stream.until("tool_call")
    stream.send(interrupt=pb.Interrupt(step=1))
    assert stream.until("result").error.kind == pb.STEP_ERROR_KIND_INTERRUPTED
    second = stream.step("add(3, 4)").until("tool_call")
    stream.reply(first, "late").send(interrupt=pb.Interrupt(step=1))
    assert stream.reply(second, "right").until("result").text == "right"


def test_a_running_step_refuses_others_and_can_be_interrupted_from_outside(wire, session):
    stream = wire.attach(session).step(f"kept = 5\n{SPIN}", stream_output=True)
    stream.until("output")
    with refused("SESSION_BUSY", "interrupt"):
        wire.run(session, "1")
    interrupt = pb.InterruptRequest(session_id=session.id)
    assert wire.call("Interrupt", interrupt).was_running
    assert stream.until("result").error.kind == pb.STEP_ERROR_KIND_INTERRUPTED
    assert not wire.call("Interrupt", interrupt).was_running
    assert wire.value(session, "kept") == 5


def test_cancelling_run_interrupts_its_step(wire, session):
    call = wire.stub.Run.future(pb.RunRequest(session_id=session.id, step=pb.Step(code=SPIN)))
    eventually(lambda: wire.get(session).running)
    call.cancel()
    eventually(lambda: not wire.get(session).running, 30)
    assert wire.get(session).generation == 1


def test_tool_time_is_free_until_the_wall_clock_cap(wire):
    session = wire.create(profile="brief")
    wire.send_tools(session, ADD)
    stream = wire.attach(session).step("add(1, 2)")
    stream.until("tool_call")
    result = stream.until("result")
    assert result.error.kind == pb.STEP_ERROR_KIND_TIMEOUT and "with its tool calls" in result.error.message
    assert result.duration_seconds >= 2


def test_tool_calls_are_capped(wire):
    session = wire.create(profile="capped")
    wire.send_tools(session, ADD)
    stream = wire.attach(session).step("while True: add(1, 2)")
    for _ in range(3):
        stream.reply(stream.until("tool_call"), 3)
    error = stream.until("result").error
    assert error.kind == pb.STEP_ERROR_KIND_LIMIT and "3 tool calls" in error.message


def test_a_crash_starts_the_next_generation(wire, session):
    wire.send_tools(session, ADD)
    crashed = wire.run(
        session, "print('last words', flush=True)\nimport os, time\ntime.sleep(0.3)\nos._exit(3)"
    )
    assert crashed.error.kind == pb.STEP_ERROR_KIND_SANDBOX_LOST and crashed.error.sandbox_replaced
    assert crashed.logs == "last words\n"
    assert wire.attach(session).send(rejoin=pb.Rejoin(step=1, generation=1)).until("result") == crashed
    with refused("SANDBOX_REPLACED") as status:
        wire.run(session, "1", generation=1, number=2)
    assert status.details.metadata["generation"] == "2"
    assert wire.run(session, "add", generation=2, number=1).error.type == "NameError"


def test_a_sandbox_that_dies_while_idle_is_replaced(wire, session):
    wire.run(session, "import os, threading\nthreading.Timer(0.2, os._exit, [1]).start()")
    eventually(lambda: wire.get(session).generation == 2)
    assert wire.value(session, "1 + 1") == 2


def test_deleting_a_session_ends_its_step_and_stream(wire):
    session = wire.create()
    stream = wire.attach(session).step(SPIN, stream_output=True)
    stream.until("output")
    wire.delete(session)
    with refused("SESSION_NOT_FOUND", "deleted"):
        stream.until("result")


def test_a_slow_reader_loses_no_output(wire, session):
    stream = wire.attach(session).step("for i in range(2000): print(i, 'x' * 10_000)", stream_output=True)
    pieces = [stream.until("output").text]
    time.sleep(1)
    while not (event := next(stream.events)).HasField("result"):
        pieces.append(event.output.text)
    assert "".join(pieces) == "".join(f"{i} {'x' * 10_000}\n" for i in range(2000))


def test_an_empty_stream_is_refused(wire):
    with pytest.raises(grpc.RpcError, match="names the session"):
        list(wire.call("Attach", iter([])))
