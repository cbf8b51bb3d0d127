"""What the model is told of its sandbox. No sandbox starts."""

from executor_api.v1 import session_pb2 as pb
from executor_server.backends.docker.mounts import mounted_folders
from executor_server.backends.docker.settings import DockerSettings
from sandgate import Sandbox
from sandgate.sandbox.instructions import describe_sandbox


def told(info, **options):
    with Sandbox(lazy=True, **options) as box:
        return describe_sandbox(info, box._calls.options)


def test_mounts_are_listed_however_they_were_given():
    settings = DockerSettings(
        mounts=[{"source": "/srv", "target": "/a"}],
        container_run_kwargs={"volumes": [r"C:\b:/b:ro,z", "/srv:/c"], "mounts": [{"Target": "/d"}]},
    )
    mounts = [
        pb.Mount(target=path, read_only=flag) for path, flag in sorted(mounted_folders(settings).items())
    ]
    assert "mounted: '/a' (read-only), '/b' (read-only), '/c', '/d'." in told(pb.Session(mounts=mounts))
    assert "mounted" not in told(pb.Session())


def test_it_offers_pip_only_where_that_is_allowed():
    assert "any of polars with the line `!pip" in told(pb.Session(), allow_install=["polars"])
    assert "a package with the line `!pip" in told(pb.Session(), allow_install=True)
    assert "pip" not in told(pb.Session())
