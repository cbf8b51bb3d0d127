"""Packages are unpacked once on the engine, and shared from there."""

import asyncio
import signal
import sys
import threading

import pytest

from executor_server.backends.docker import layers
from executor_server.errors import ServiceError
from executor_server.progress import no_progress
from sandgate import Client, SandgateError
from tests.docker.steps import copies, profile
from tests.services import eventually
from tests.steps import value


@pytest.mark.long
def test_a_second_session_with_pandas_and_matplotlib_copies_nothing(start):
    code = """
        import os, pandas, matplotlib.pyplot as plt
        plt.plot(pandas.Series([1, 2]).cumsum()); plt.show()
        os.stat(pandas.__file__).st_mtime_ns, os.path.exists(pandas.__spec__.cached)
    """
    written = value(
        start(packages=["pandas", "matplotlib"]), "import os, pandas; os.stat(pandas.__file__).st_mtime_ns"
    )
    told = []
    second = start(packages=["matplotlib", "pandas"], progress=lambda *report: told.append(report))
    assert "Copying" not in str(told)
    assert value(second, code) == (written, True)
    assert value(second, "import shutil; shutil.disk_usage('/tmp').used") < 1 << 20
    assert value(second, "bool(os.statvfs(pandas.__file__).f_flag & os.ST_RDONLY)")


def test_wheels_suit_the_image_and_none_of_their_code_runs(serve, image, index):
    plant = "import os; open('/opt/planted', 'w') if os.access('/opt', os.W_OK) else 0\n"
    files = {"tool.pth": plant, "sitecustomize.py": plant, "broken.py": "def (:"}
    files |= {"tool/cli.py": "def main(): print('ran')"}
    files |= {"tool-2.0.dist-info/entry_points.txt": "[console_scripts]\ntool = tool.cli:main\n"}
    index.add("tool", "2.0", ["alpha"], files=files)
    index.add("tool", "3.0", tag="py3-none-win_amd64")
    index.add("tool", "4.0", python=f">=3.{sys.version_info.minor + 50}")
    index.add("alpha", "0.5")
    server = serve(profile(image, index))
    with Client(server.address) as client, client.create_session("box", packages=["tool"]) as session:
        assert value(session, "import tool, alpha; tool.VERSION, alpha.VERSION") == ("2.0", "1.0")
        assert value(session, "import subprocess; subprocess.check_output('tool')") == b"ran\n"
        assert not value(session, "import os; os.path.exists('/opt/planted')")
        # A later package goes ahead of the layer.
        session.install_packages(["alpha==0.5"])
        child = "subprocess.check_output([sys.executable, '-c', 'import alpha; print(alpha.VERSION)'])"
        assert value(session, f"import sys; {child}") == b"0.5\n"


@pytest.mark.long
async def test_servers_that_build_the_same_layer_at_once(backend_with, index, image):
    first, second = backend_with(index=index), backend_with(index=index)
    copied = await asyncio.gather(copies(first, "alpha"), copies(first, "alpha"), copies(second, "alpha"))
    assert any(copied) and not all(copied[:2])
    assert not await copies(backend_with(index=index), "alpha")
    assert await copies(first, "beta")
    assert len(image.layers()) == 2 and not image.containers()


@pytest.mark.long
async def test_a_new_image_under_the_same_name_gets_a_new_layer(backend_with, index, image):
    backend = backend_with(index=index)
    assert await copies(backend, "alpha")
    image.extend("ENV CHANGED=1")
    assert await copies(backend, "alpha")


async def test_a_cancelled_build_leaves_nothing(backend_with, index, image):
    backend = backend_with(index=index)
    build = asyncio.create_task(
        backend.prepare(["alpha"], lambda activity, _: activity.startswith("Byte") and build.cancel())
    )
    await asyncio.wait([build])
    assert build.cancelled() and not image.containers() and not image.layers()


@pytest.mark.long
def test_a_killed_servers_build_leaves_nothing(serve, image, index):
    slow = {f"slow/m{number}.py": "x = [1, 2, 3]\n" * 3000 for number in range(40)}
    index.add("slow", "1.0", files=slow)
    server = serve(profile(image, index))

    def kill_it():
        eventually(
            lambda: any(found["State"] == "running" for found in image.containers("sandgate.role=layer"))
        )
        server.stop(signal.SIGKILL)

    (killer := threading.Thread(target=kill_it)).start()
    with Client(server.address, retry_seconds=0) as client, pytest.raises(SandgateError):
        client.create_session("box", packages=["slow"])
    killer.join()
    eventually(lambda: not image.containers())
    assert not image.layers()


async def test_a_wheel_that_cannot_be_unpacked_is_named(backend_with, index, image):
    # One wheel's file is where the other needs a folder.
    index.add("early", "1.0", files={"clash": "x"})
    index.add("late", "1.0", files={"clash/inner.py": "x = 1"})
    with pytest.raises(ServiceError, match=r"could not be placed.*late-1\.0.*Choose other"):
        await backend_with(index=index).prepare(["early", "late"], no_progress)
    assert not image.containers() and not image.layers()


@pytest.mark.long
def test_an_image_without_pyc_files_gets_them(start, image):
    # Most of the library keeps its files, or the test would be slow.
    image.extend(
        """RUN python3 -Bc "import json, shutil; shutil.rmtree(json.__path__[0] + '/__pycache__')" """
    )
    assert value(start(image=image.name), "import json, os; os.path.exists(json.__spec__.cached)")


async def test_a_build_whose_engine_falls_silent_ends(backend_with, index, image, monkeypatch):
    async def never(stream):
        await asyncio.Event().wait()

    monkeypatch.setattr(layers, "_is_done", never)
    monkeypatch.setattr(layers, "_ANSWER_SECONDS", 1)
    with pytest.raises(ServiceError, match="stopped answering"):
        await backend_with(index=index).prepare(["alpha"], no_progress)
    assert not image.containers() and not image.layers()
