"""`sandgate doctor` on a real engine, and a limit that the engine drops from one container."""

import json

import pytest

from executor_server.errors import ServiceError
from executor_server.progress import no_progress
from tests.cli.command import sandgate
from tests.docker.registry import Registry
from tests.services import ServerProcess


@pytest.mark.long
def test_doctor_starts_what_is_there_and_pulls_only_if_asked(engine, image, tmp_path):
    with Registry(engine.version()["Arch"], {"test": image.mark}) as registry:
        absent = f"{registry.address}/bare"
        profiles = {
            "good": f'image = "{image.name}"',
            "bad": f'image = "{image.name}", mounts = [{{ source = "/absent/folder", target = "/data" }}]',
            "absent": f'image = "{absent}"',
        }
        table = '[profiles.{}]\nbackend = "docker"\nsettings = {{ {} }}\n'
        with ServerProcess(tmp_path, "".join(table.format(*each) for each in profiles.items())) as server:
            done = sandgate("doctor", "--json", "--server", server.address)
            good, bad, unknown = json.loads(done.out)
            assert (done.returncode, good["state"], bad["state"]) == (0, "ready", "not ready")
            assert "must exist on the engine's machine" in bad["problem"]
            assert (unknown["ready"], unknown["state"]) == (False, "unknown")
            assert f"pull the image {absent}" in unknown["problem"] and not engine.images.list(absent)

            done = sandgate("doctor", "absent", "--start", "--server", server.address)
            assert done.returncode == 1 and "has no Python" in " ".join(done.out.split())
    assert not image.containers()


@pytest.mark.parametrize(("key", "name"), [("Memory", "memory"), ("PidsLimit", "pids"), ("CpuQuota", "cpus")])
async def test_a_container_that_lost_a_limit_is_refused(backend_with, spec, image, monkeypatch, key, name):
    """An engine that lacks a controller takes the limit out of the request, as this does."""
    from docker import APIClient

    create = APIClient.create_container_from_config

    def drop(self, config, *arguments):
        if config["Labels"]["sandgate.role"] == "sandbox":
            del config["HostConfig"][key]
            del config["HostConfig"]["MemorySwap"]
        return create(self, config, *arguments)

    monkeypatch.setattr(APIClient, "create_container_from_config", drop)
    with pytest.raises(ServiceError, match=rf'accept_unenforced_limits = \["{name}"\]'):
        await backend_with().create(spec(), no_progress)
    assert not image.containers()
    if name == "cpus":
        await (await backend_with(accept_unenforced_limits=[name]).create(spec(), no_progress)).destroy()
