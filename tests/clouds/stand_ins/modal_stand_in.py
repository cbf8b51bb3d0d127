"""A stand-in for Modal's API and its command router, as the SDK speaks to them."""

import asyncio
import base64
import contextlib
import hashlib
import json
import os
import secrets
import shlex
import sys
import time

from google.protobuf import message_factory
from grpclib import GRPCError, Status
from grpclib.const import Cardinality, Handler
from grpclib.server import Server
from modal._utils.grpc_utils import custom_detail_codec
from modal_proto import api_pb2 as api
from modal_proto import task_command_router_pb2 as router
from uv import find_uv_bin

from tests.clouds import seal
from tests.clouds.stand_ins.cloud import StandIn

TOKEN_ID = "ak-0123456789abcdefghijkl"
TOKEN_SECRET = "as-mnopqrstuvwxyz01234567"
# For a test that gives the image builder an index of its own.
INSTALLER_OPTIONS = []
_MAX_TIMEOUT = 24 * 3600
_API = api.DESCRIPTOR.services_by_name["ModalClient"]
_ROUTER = router.DESCRIPTOR.services_by_name["TaskCommandRouter"]
_SUCCESS = {"status": api.GenericResult.GENERIC_STATUS_SUCCESS}


def _jwt():
    claims = base64.urlsafe_b64encode(json.dumps({"exp": int(time.time()) + 86400}).encode())
    return f"e30.{claims.decode().rstrip('=')}.c2lnbmF0dXJl"


def _object_id(prefix, name):
    return f"{prefix}-{hashlib.sha256(name.encode()).hexdigest()[:22]}"


def _tags(request):
    return {tag.tag_name: tag.tag_value for tag in request.tags}


class Output:
    """All that a process has written to one pipe, to be read from any offset."""

    def __init__(self):
        self.data = bytearray()
        self.ended = False
        self.changed = asyncio.Condition()

    async def fill(self, pipe):
        while not self.ended:
            chunk = await pipe.read(1 << 20)
            async with self.changed:
                self.data += chunk
                self.ended = not chunk
                self.changed.notify_all()

    async def read(self, offset):
        async with self.changed:
            await self.changed.wait_for(lambda: self.ended or len(self.data) > offset)
        return bytes(self.data[offset : offset + (1 << 20)])


class Exec:
    def __init__(self, machine, process):
        self.process = process
        self.written = 0
        self.outputs = {
            router.TASK_EXEC_STDIO_FILE_DESCRIPTOR_STDOUT: Output(),
            router.TASK_EXEC_STDIO_FILE_DESCRIPTOR_STDERR: Output(),
        }
        for output, pipe in zip(
            self.outputs.values(), (process.child.stdout, process.child.stderr), strict=True
        ):
            machine.spawn(output.fill(pipe))

    def exit_status(self):
        status = self.process.status
        return {} if status is None else {"code": status} if status >= 0 else {"signal": -status}


class ModalStandIn(StandIn):
    name = "modal"
    credentials = {"token_id": TOKEN_ID, "token_secret": TOKEN_SECRET}
    environment = {"MODAL_TOKEN_ID": TOKEN_ID, "MODAL_TOKEN_SECRET": TOKEN_SECRET}

    def __init__(self):
        self.apps = {}
        # The Dockerfile of each image with those below it, and its folders of installed packages.
        self.dockerfiles = {}
        self._layers = {}
        # The variables of each secret, by name.
        self.secrets = {}
        self._created = {}
        self._execs = {}
        super().__init__()

    def __mapping__(self):
        # A sandbox with a GPU takes the older calls, which have no V2 in their names.
        routes = {
            "ClientHello": ("hello", self._nothing),
            "AuthTokenGet": ("token", self._token),
            "AppGetOrCreate": ("app", self._app),
            "EnvironmentGetOrCreate": ("environment", self._environment),
            "ImageGetOrCreate": ("build", self._build),
            "ImageFromId": ("image", self._image),
            "MountBatchedCheckExistence": ("mount", self._nothing),
            "MountGetOrCreate": ("mount", self._mount),
            "SecretGetOrCreate": ("secret", self._secret),
            "VolumeGetOrCreate": ("volume", self._volume),
            "SandboxCreate": ("create", self._create_with_gpu),
            "SandboxCreateV2": ("create", self._create),
            "SandboxGetTaskId": ("task", self._task),
            "TaskGetCommandRouterAccess": ("access", self._access),
            "SandboxGetCommandRouterAccess": ("access", self._access),
            "SandboxGetStatus": ("inspect", self._status),
            "SandboxListPage": ("list", self._list),
            "SandboxTerminate": ("remove", self._terminate),
            "SandboxTerminateV2": ("remove", self._terminate),
            "TaskExecStart": ("start", self._exec),
            "TaskExecStdinWrite": ("write", self._write),
            "TaskExecStdioRead": ("read", self._read),
            "TaskExecPoll": ("inspect", self._poll),
            "TaskExecWait": ("wait", self._wait),
        }
        return dict(self._route(name, *route) for name, route in routes.items())

    def _route(self, name, operation, handler):
        service = _ROUTER if name.startswith("TaskExec") else _API
        method = service.methods_by_name[name]
        request_type, reply_type = map(
            message_factory.GetMessageClass, (method.input_type, method.output_type)
        )

        async def serve(stream):
            request = await stream.recv_message()
            token = stream.metadata.get("x-modal-token-id"), stream.metadata.get("x-modal-token-secret")
            if service is _ROUTER:
                # This request would be inside the sandbox.
                assert TOKEN_SECRET not in str(stream.metadata)
                assert TOKEN_SECRET.encode() not in request.SerializeToString()
            elif token != (TOKEN_ID, TOKEN_SECRET):
                # The worst case: a service that quotes the token.
                raise GRPCError(Status.UNAUTHENTICATED, "Token {} with secret {} is not valid".format(*token))
            fields = await self._perform(operation, lambda: handler(request, stream), _dropper(stream))
            if not method.server_streaming:
                await stream.send_message(reply_type(**fields))

        cardinality = Cardinality.UNARY_STREAM if method.server_streaming else Cardinality.UNARY_UNARY
        return f"/{service.full_name}/{name}", Handler(serve, cardinality, request_type, reply_type)

    async def _listen(self, listener):
        self._server = Server([self], status_details_codec=custom_detail_codec)
        await self._server.start(sock=listener)

    async def _stop_listening(self):
        self._server.close()
        # From Python 3.12 this also waits for clients to hang up, which the SDK's shared one never does.
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._server.wait_closed(), 0.5)

    async def _reset(self):
        await super()._reset()
        self._execs.clear()

    def _new_id(self):
        return "sb-" + secrets.token_hex(13)

    def _fail(self, fault):
        if fault == "outage":
            return GRPCError(Status.UNAVAILABLE, "no healthy upstream")
        if fault == "quota":
            return GRPCError(Status.RESOURCE_EXHAUSTED, "workspace billing cycle spend limit reached")
        if fault == "throttle":
            return GRPCError(Status.RESOURCE_EXHAUSTED, "Slow down", [api.RPCRetryPolicy(retry_after_secs=6)])
        return GRPCError(Status.RESOURCE_EXHAUSTED, "Sandbox creation rate limit exceeded")

    async def _nothing(self, request, stream):
        return {}

    async def _token(self, request, stream):
        return {"token": _jwt()}

    async def _access(self, request, stream):
        return {"url": seal.URLS["modal"], "jwt": _jwt()}

    async def _environment(self, request, stream):
        settings = {"image_builder_version": "2025.06"}
        return {"environment_id": "en-main", "metadata": {"name": "main", "settings": settings}}

    async def _app(self, request, stream):
        name = request.app_name
        if name in self.apps.values():
            return {"app_id": name}
        if request.object_creation_type == api.OBJECT_CREATION_TYPE_CREATE_IF_MISSING:
            self.apps[name] = _object_id("ap", name)
        if name not in self.apps:
            raise GRPCError(Status.NOT_FOUND, f"App '{name}' not found")
        return {"app_id": self.apps[name]}

    async def _secret(self, request, stream):
        name = request.deployment_name or secrets.token_hex()
        if not request.deployment_name:
            self.secrets[name] = dict(request.env_dict)
        if name not in self.secrets:
            raise GRPCError(Status.NOT_FOUND, f"Secret '{name}' not found")
        return {"secret_id": f"st-{name}"}

    async def _mount(self, request, stream):
        return {"mount_id": _object_id("mo", str(request.files))}

    async def _volume(self, request, stream):
        return {"volume_id": f"vo-{request.deployment_name}"}

    async def _image(self, request, stream):
        if request.image_id not in self.dockerfiles:
            raise GRPCError(Status.NOT_FOUND, f"Image '{request.image_id}' not found")
        return {"image_id": request.image_id}

    async def _build(self, request, stream):
        """Of a Dockerfile, only `uv pip install` is really run."""
        bases = [base.image_id for base in request.image.base_images]
        commands = list(request.image.dockerfile_commands)
        dockerfile = [line for base in bases for line in self.dockerfiles[base]] + commands
        image_id = _object_id("im", "\n".join(dockerfile))
        if image_id not in self.dockerfiles:
            layers = [layer for base in bases for layer in self._layers[base]]
            for command in commands:
                if command.startswith("RUN /.uv/uv pip install"):
                    layers.append(self.root / image_id)
                    if problem := await _install(command, layers[-1]):
                        failure = {"status": api.GenericResult.GENERIC_STATUS_FAILURE, "exception": problem}
                        return {"image_id": image_id, "result": failure}
            self.dockerfiles[image_id], self._layers[image_id] = dockerfile, layers
        return {"image_id": image_id, "result": _SUCCESS}

    def _make(self, request, stream, machine_id, env):
        definition = request.definition
        if definition.timeout_secs > _MAX_TIMEOUT:
            raise GRPCError(Status.INVALID_ARGUMENT, "Timeout must be at most 86400 seconds")
        if request.app_id not in self.apps.values():
            raise GRPCError(Status.FAILED_PRECONDITION, "App is stopped")
        key = stream.metadata["x-idempotency-key"]
        if key not in self._created:
            for secret_id in definition.secret_ids:
                env = self.secrets[secret_id.removeprefix("st-")] | env
            self._created[key] = self._new_machine(
                machine_id,
                request=request,
                labels=_tags(request),
                env=env,
                seconds=definition.timeout_secs,
                memory_mb=definition.resources.memory_mb_max,
                layers=self._layers[definition.image_id],
            )
        return {"sandbox_id": self._created[key].id, "metadata": {"app_id": request.app_id}}

    async def _create(self, request, stream):
        env = {
            name: value for source in request.secret_sources for name, value in source.env.contents.items()
        }
        made = self._make(request, stream, self._new_id(), env)
        access = await self._access(request, stream)
        return made | {"task_id": f"ta-{made['sandbox_id']}", "command_router_access": access}

    async def _create_with_gpu(self, request, stream):
        # The SDK tells the older kind by the length of its id.
        return self._make(request, stream, self._new_id()[:25], {})

    def _machine(self, machine_id):
        if machine_id not in self.machines:
            raise GRPCError(Status.NOT_FOUND, "Sandbox not found")
        return self.machines[machine_id]

    async def _task(self, request, stream):
        return {"task_id": f"ta-{self._machine(request.sandbox_id).id}"}

    async def _status(self, request, stream):
        if reason := self._machine(request.sandbox_id).ended:
            code = f"TERMINATION_REASON_{'user_terminated' if reason == 'removed' else reason}".upper()
            return {"status": {"state": "STATE_TERMINATED", "termination_reason": code}}
        return {"status": {"state": "STATE_READY", "is_running": True}}

    async def _list(self, request, stream):
        page, token = self._page(_tags(request), request.page_token)
        return {"sandboxes": [{"sandbox": {"id": machine.id}} for machine in page], "next_page_token": token}

    async def _terminate(self, request, stream):
        self._machine(request.sandbox_id).end("removed")
        return {}

    def _running(self, request):
        machine = self._machine(request.task_id.removeprefix("ta-"))
        if machine.ended:
            raise GRPCError(Status.NOT_FOUND, "Task has already finished")
        return machine

    async def _exec(self, request, stream):
        machine = self._running(request)

        async def start():
            return Exec(machine, await machine.start(request.command_args, request.env))

        if request.exec_id not in self._execs:
            self._execs[request.exec_id] = machine.spawn(start())
        await self._find_exec(request)
        return {}

    async def _find_exec(self, request):
        self._running(request)
        return await asyncio.shield(self._execs[request.exec_id])

    async def _write(self, request, stream):
        found = await self._find_exec(request)
        if request.offset > found.written:
            raise GRPCError(Status.INVALID_ARGUMENT, "a gap in stdin")
        fresh = request.data[found.written - request.offset :]
        found.written += len(fresh)
        try:
            await found.process.write(fresh)
        except ConnectionError:
            raise GRPCError(Status.FAILED_PRECONDITION, "stdin is closed") from None
        return {}

    async def _read(self, request, stream):
        output = (await self._find_exec(request)).outputs[request.file_descriptor]
        self._streams[self._running(request).id].append(_dropper(stream))
        offset = request.offset
        while chunk := await output.read(offset):
            await stream.send_message(router.TaskExecStdioReadResponse(data=chunk))
            offset += len(chunk)
        self._running(request)

    async def _poll(self, request, stream):
        return (await self._find_exec(request)).exit_status()

    async def _wait(self, request, stream):
        await (await self._find_exec(request)).process.exited.wait()
        return await self._poll(request, stream)


def _dropper(stream):
    transport = stream._stream._transport

    def drop():
        with contextlib.suppress(AttributeError):  # closed already
            transport.abort()

    return drop


async def _install(command, target):
    """Run a layer's installation into `target`. Return what went wrong, if anything."""
    words = shlex.split(command.replace("--python $(command -v python) --compile-bytecode", ""))[2:]
    installer = await asyncio.create_subprocess_exec(
        *(
            find_uv_bin(),
            *words,
            *INSTALLER_OPTIONS,
            "--quiet",
            "--python",
            sys.executable,
            "--target",
            target,
        ),
        cwd=target.parent,
        stderr=asyncio.subprocess.PIPE,
    )
    try:
        _, complaint = await installer.communicate()
    finally:
        if installer.returncode is None:
            installer.kill()
    # A real image has one Python. Here the installer's is not the machine's, which alone sees the layer.
    for script in target.glob("bin/*"):
        script.write_bytes(script.read_bytes().replace(os.fsencode(sys.executable), b"/usr/bin/env python3"))
    return complaint.decode() if installer.returncode else ""


STAND_IN = ModalStandIn
