"""Images built from Sandgate's Dockerfiles, and from a profile's."""

import subprocess
import sys
from pathlib import Path

import pytest

from executor_server.progress import no_progress
from tests.docker.wheelhouse import base_with_wheels
from tests.steps import value

COMMAND = [Path(sys.executable).with_name("sandgate"), "images", "build"]
LIBRARIES = ["matplotlib", "numpy", "openpyxl", "pandas", "pillow", "scikit-learn", "scipy", "seaborn"]


def build(*arguments):
    return subprocess.run([*COMMAND, *arguments], capture_output=True, text=True)


@pytest.mark.long
def test_the_data_science_image(engine, start):
    done = build("DataScience", "--base", base_with_wheels(engine, LIBRARIES), "--tag", "test")
    assert (done.returncode, done.stdout) == (0, "sandgate-datascience:test\n"), done.stderr
    assert "Building" in done.stderr
    told = []
    session = start(
        image="sandgate-datascience:test", packages=["pandas"], progress=lambda *r: told.append(r)
    )
    assert "Copying" not in str(told)
    code = """
        import os, openpyxl, pandas, seaborn
        from sklearn.linear_model import LinearRegression
        frame = pandas.DataFrame({"x": [1, 2, 3], "y": [2, 4, 6]})
        round(LinearRegression().fit(frame[["x"]], frame.y).coef_[0]), os.path.exists(seaborn.__spec__.cached)
    """
    assert value(session, code) == (2, True)


@pytest.mark.long
def test_a_failed_build_shows_why_and_leaves_no_container(image):
    done = build(
        "datascience", "--base", image.name, "--network", "none", "--build-arg", "PIP_INDEX_URL=file:///none"
    )
    assert done.returncode == 1 and "could not be built" in done.stderr and "matplotlib" in done.stderr
    assert "Traceback" not in done.stderr
    assert not image.engine.api.containers(all=True, filters=image.filters)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["nonsense"], "Choose from: datascience"),
        (["--base", "a b"], "not an image"),
        (["--build-arg", "X"], "NAME="),
    ],
)
def test_bad_arguments(arguments, expected):
    done = build(*arguments)
    assert done.returncode == 2 and expected in done.stderr


def test_dockerfile_content(start, image):
    session = start(dockerfile_content=image.dockerfile + "ENV BUILT=yes")
    assert value(session, "import os; os.environ['BUILT']") == "yes"


async def test_build_new_image(backend_with, image, engine):
    async def variables(**settings):
        await backend_with(dockerfile_content=image.dockerfile + "ENV BUILT=yes", **settings).prepare(
            (), no_progress
        )
        return engine.images.get(settings.get("image", image.name)).attrs["Config"]["Env"]

    assert "BUILT=yes" not in await variables(build_new_image=False)
    assert "BUILT=yes" in await variables(build_new_image=False, image=f"{image.name}-absent")
    assert "BUILT=yes" in await variables(build_new_image=True)
