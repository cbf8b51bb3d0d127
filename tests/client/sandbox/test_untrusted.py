"""What the client does with paths, images and messages that it has no reason to trust."""

import io
import struct
import time
import zlib

import pytest
from PIL import Image, PngImagePlugin

from executor_api.codec import StandIn, encode
from executor_api.v1 import step_pb2 as pb
from executor_api.v1.value_pb2 import Chunk, Chunked, Value
from sandgate import Display, SandboxExecutor, StepResult, errors
from sandgate.adapters.smolagents.images import read_images
from sandgate.protocol import wire
from sandgate.protocol.step import MAX_DISPLAYS, Called, Ended, StepProtocol
from sandgate.protocol.tools import read_arguments
from sandgate.sandbox.files import outputs
from sandgate.sandbox.files.destination import Destination


@pytest.mark.parametrize(
    "path", ["", "..", "../x", "a/../../x", "/x", "a//b", "./a", "a\\..\\b", "a\0", "a/" * 40 + "b"]
)
def test_a_path_cannot_leave_the_output_folder(tmp_path, path):
    folder = outputs.prepare_folder(tmp_path / "out")
    with pytest.raises(errors.SandboxFileError):
        Destination(str(folder)).locate(path)
    assert list(tmp_path.rglob("*")) == [folder]


def test_outputs_stop_at_their_cap(server, tmp_path, monkeypatch):
    monkeypatch.setattr(outputs, "MAX_BYTES", 25)
    with SandboxExecutor("process", server=server.address, output_dir=tmp_path) as executor:
        logs = [
            executor(f"import pathlib\npathlib.Path({name!r}).write_text('x' * 10)").logs for name in "aabc"
        ]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b"]
    assert logs[:3] == [""] * 3 and "'c'" in logs[3]


def test_outputs_that_take_too_long_wait_for_the_next_step(server, tmp_path, monkeypatch):
    with SandboxExecutor("process", server=server.address, output_dir=tmp_path) as executor:
        with monkeypatch.context() as patch:
            patch.setattr(outputs, "COLLECT_SECONDS", -1)
            assert "goes on after the next step" in executor("open('a', 'w').close()").logs
        assert not (tmp_path / "a").exists()
        assert executor("1").logs == "" and (tmp_path / "a").exists()


def test_large_calls_from_many_threads_wait_their_turn(server):
    with SandboxExecutor("process", server=server.address) as executor:
        executor.send_tools({"size": lambda data: time.sleep(0.02) or len(data)})
        code = "import concurrent.futures as c\nsum(c.ThreadPoolExecutor(30).map(size, [bytes(10**6)] * 30))"
        assert executor(code).output == 30 * 10**6


def saved(format, **options):
    file = io.BytesIO()
    Image.new("RGB", (4, 3)).save(file, format, **options)
    return file.getvalue()


def test_only_sound_images_of_a_fair_size_are_opened(recwarn):
    png = saved("PNG")
    header = b"IHDR" + struct.pack(">II", 11_000, 11_000) + png[24:29]
    vast = png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]
    shown = [Display("image/png", data) for data in (png, vast, png[:45], saved("TIFF"), b"")]
    shown += [Display("image/jpeg", saved("JPEG")), Display("text/html", b"<b>")]
    images, left_out = read_images(StepResult(displays=tuple(shown)))
    assert ([image.size for image in images], left_out) == ([(4, 3)] * 2, 4)
    assert not recwarn.list


def test_an_images_metadata_is_not_inflated():
    notes = PngImagePlugin.PngInfo()
    notes.add_text("small", "kept")
    notes.add_text("zipped", "x" * 1_000_000, zip=True)
    notes.add_itxt("international", "x" * 1_000_000, zip=True)
    png = saved("PNG", pnginfo=notes, icc_profile=bytes(1_000_000))
    (image,), _ = read_images(StepResult(displays=(Display("image/png", png),)))
    assert (image.size, image.info, image.text) == ((4, 3), {"small": "kept"}, {"small": "kept"})


def test_a_jpeg_of_endless_scans_is_left_out():
    jpeg = saved("JPEG", progressive=True)
    scan = jpeg[jpeg.rindex(b"\xff\xda") : -2]
    shown = [Display("image/jpeg", jpeg[:-2] + scan * count + jpeg[-2:]) for count in (1, 200)]
    images, left_out = read_images(StepResult(displays=tuple(shown)))
    assert (len(images), left_out) == (1, 1)


@pytest.mark.parametrize("arguments", [[1], {1: 2}, {"*": "abc"}, {"a": [{"b": StandIn("Box", "box")}]}])
def test_malformed_arguments_reach_no_tool(arguments):
    with pytest.raises(TypeError, match="did not run"):
        read_arguments("tool", wire.Incoming(wire.head(encode(arguments))), allow_pickle=False)


@pytest.fixture
def protocol():
    return StepProtocol("session", pb.Step(number=2, generation=1), 100)


def test_messages_of_other_steps_are_dropped(protocol):
    assert protocol.receive(pb.AttachResponse(result=pb.StepResult(step=1, generation=1))) is None
    assert protocol.receive(pb.AttachResponse(tool_call=pb.ToolCall(step=3, name="tool"))) is None
    assert isinstance(protocol.receive(pb.AttachResponse(result=pb.StepResult(step=2, generation=1))), Ended)


def test_a_long_shutdown_is_not_taken_for_a_lost_race(protocol):
    never_started = errors.StepOutOfOrderError("refused")
    never_started.metadata = {"last_step": "1"}
    for _ in range(100):
        assert protocol.opening().HasField("step") and protocol.opening().HasField("rejoin")
        assert protocol.refused(never_started) is None
    with pytest.raises(errors.StepOutOfOrderError):
        for _ in range(100):
            assert protocol.opening().HasField("step") and protocol.refused(never_started) is None


def test_a_call_whose_value_was_given_up_runs_no_tool(protocol):
    call = pb.ToolCall(step=2, call_id=1, arguments=Value(chunked=Chunked(json_size=2)))
    half = pb.AttachResponse(chunk=Chunk(data=b"{"))
    for message in (
        pb.AttachResponse(tool_call=call),
        half,
        pb.AttachResponse(output=pb.Output(step=1)),
        half,
    ):
        assert protocol.receive(message) is None
    events = [protocol.receive(message) for message in (pb.AttachResponse(tool_call=call), half, half)]
    assert isinstance(events[-1], Called)


def test_sizes_and_displays_are_bounded(protocol):
    for _ in range(MAX_DISPLAYS + 3):
        protocol.receive(pb.AttachResponse(display=pb.Display(step=2, data=Value(binary=b"x"))))
    assert (len(protocol.displays), protocol.displays_left_out) == (MAX_DISPLAYS, 3)
    with pytest.raises(errors.ServerError):
        wire.Incoming(Value(chunked=Chunked(binary_size=1 << 40)))
    with pytest.raises(errors.ServerError):
        wire.Incoming(Value(chunked=Chunked(binary_size=1))).add(b"xx")
