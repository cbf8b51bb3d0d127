"""A stand-in for E2B's API and for the daemon in its sandboxes, as the SDK speaks to them."""

import asyncio
import base64
import contextlib
import json
import secrets
import signal
import struct
from datetime import UTC, datetime
from urllib.parse import parse_qsl, unquote

from aiohttp import web

from tests.clouds.stand_ins.cloud import StandIn

API_KEY = "e2b_0123456789abcdef0123456789abcdef01234567"
DEFAULT_TEMPLATE = "code-interpreter-v1"
_MAX_TIMEOUT = 3600


def _error(kind, message):
    body = json.dumps({"code": kind.status_code, "message": message})
    return kind(text=body, content_type="application/json")


def _envelope(message, flags=0):
    body = json.dumps(message).encode()
    return struct.pack(">BI", flags, len(body)) + body


def _describe(machine):
    return {
        "templateID": (machine.request or {}).get("templateID", "base"),
        "sandboxID": machine.id,
        "clientID": "stand-in",
        "envdVersion": "0.12.0",
        "startedAt": datetime.now(UTC).isoformat(),
        "endAt": datetime.fromtimestamp(machine.expires, UTC).isoformat(),
        "cpuCount": 2,
        "memoryMB": machine.memory_mb,
        "diskSizeMB": 1024,
        "state": "paused" if machine.paused else "running",
        "metadata": machine.labels,
        "pausedRetentionSeconds": None,
        "expiresAt": None,
    }


class Command:
    """A process whose output goes to whoever is attached, and is lost while nobody is."""

    def __init__(self, machine, process):
        self.process = process
        self.listeners = set()
        self.done = asyncio.Event()
        self._machine = machine

    async def relay(self):
        child = self.process.child
        copies = [
            self._machine.spawn(self._copy(name, getattr(child, name))) for name in ("stdout", "stderr")
        ]
        await self.process.exited.wait()
        await asyncio.wait(copies, timeout=1)
        self.done.set()

    async def _copy(self, name, pipe):
        while chunk := await pipe.read(1 << 18):
            event = _envelope({"event": {"data": {name: base64.b64encode(chunk).decode()}}})
            for listener in list(self.listeners):
                with contextlib.suppress(ConnectionError):
                    await listener.write(event)

    def end_event(self):
        status = self.process.status
        if status >= 0:
            return {"exitCode": status, "exited": True, "status": f"exit status {status}"}
        text = f"signal: {signal.strsignal(-status).lower()}"
        return {"exitCode": -1, "status": text, "error": text}


class E2BStandIn(StandIn):
    name = "e2b"
    credentials = {"api_key": API_KEY}
    environment = {"E2B_API_KEY": API_KEY}

    def __init__(self):
        # Folders of installed packages, by template.
        self.templates = {DEFAULT_TEMPLATE: []}
        self.ignores_filters = False
        self._created = {}
        self._commands = {}
        super().__init__()

    async def _listen(self, listener):
        app = web.Application(client_max_size=16 << 20)
        api, daemon = self._api_route, self._daemon_route
        app.add_routes(
            [
                web.post("/v2/sandboxes", api("create", self._create)),
                web.get("/v2/sandboxes", api("list", self._list)),
                web.get("/sandboxes/{id}", api("inspect", self._get)),
                web.delete("/sandboxes/{id}", api("remove", self._delete)),
                web.post("/sandboxes/{id}/timeout", api("extend", self._set_timeout)),
                web.get("/health", daemon("health", self._health)),
                web.post("/process.Process/Start", daemon("start", self._run)),
                web.post("/process.Process/Connect", daemon("read", self._connect)),
                web.post("/process.Process/SendInput", daemon("write", self._send_input)),
                web.post("/process.Process/List", daemon("inspect", self._list_processes)),
            ]
        )
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
        await self._runner.setup()
        await web.SockSite(self._runner, listener).start()

    async def _stop_listening(self):
        await self._runner.cleanup()

    async def _reset(self):
        await super()._reset()
        self.ignores_filters = False
        self._commands.clear()

    def _new_id(self):
        return "i" + secrets.token_hex(10)

    def _fail(self, fault):
        if fault == "outage":
            return _error(web.HTTPServiceUnavailable, "no healthy upstream")
        if fault == "quota":
            return _error(
                web.HTTPTooManyRequests,
                "you have reached the maximum number of concurrent E2B sandboxes (20)",
            )
        return _error(web.HTTPTooManyRequests, "Rate limit exceeded")

    def _api_route(self, operation, handler):
        async def serve(request):
            if (key := request.headers.get("X-API-KEY")) != API_KEY:
                # The worst case: a service that quotes the key.
                raise _error(web.HTTPUnauthorized, f"Invalid API key {key}")
            await request.read()
            return await self._perform(operation, lambda: handler(request), request.transport.abort)

        return serve

    def _daemon_route(self, operation, handler):
        async def serve(request):
            # This request would be inside the sandbox.
            body = await request.read()
            assert API_KEY not in f"{request.raw_headers}" and API_KEY.encode() not in body
            machine = self.machines.get(request.headers["E2b-Sandbox-Id"])
            if machine is None or machine.ended or machine.paused:
                raise _error(web.HTTPBadGateway, "The sandbox was not found")
            if request.headers.get("X-Access-Token") != f"token-{machine.id}":
                raise _error(web.HTTPUnauthorized, "unauthorized access")
            message = json.loads(body[5:] if "connect+" in request.content_type else body or "{}")
            act = lambda: handler(request, machine, message)  # noqa: E731
            return await self._perform(operation, act, request.transport.abort)

        return serve

    def _machine(self, request):
        machine = self.machines.get(request.match_info["id"])
        if machine is None or machine.ended:
            raise _error(web.HTTPNotFound, "sandbox doesn't exist or you don't have access to it")
        return machine

    async def _create(self, request):
        body = await request.json()
        if body["templateID"] not in self.templates:
            raise _error(web.HTTPNotFound, f"template '{body['templateID']}' not found")
        if body.get("timeout", 0) > _MAX_TIMEOUT:
            raise _error(web.HTTPBadRequest, "Timeout cannot be greater than 1 hours")
        if body.get("memoryMB", 0) % 128:
            raise _error(web.HTTPBadRequest, "memory must be in steps of 128 MiB")
        key = request.headers.get("Idempotency-Key") or secrets.token_hex()
        if key not in self._created:
            self._created[key] = self._new_machine(
                self._new_id(),
                request=body,
                labels=body.get("metadata", {}),
                env=body.get("envVars", {}),
                seconds=body.get("timeout", 300),
                memory_mb=body.get("memoryMB", 2048),
                layers=self.templates[body["templateID"]],
            )
        machine = self._created[key]
        return web.json_response(_describe(machine) | {"envdAccessToken": f"token-{machine.id}"}, status=201)

    async def _list(self, request):
        labels = {unquote(key): unquote(value) for key, value in parse_qsl(request.query.get("metadata", ""))}
        page, token = self._page({} if self.ignores_filters else labels, request.query.get("nextToken"))
        return web.json_response(list(map(_describe, page)), headers={"x-next-token": token} if token else {})

    async def _get(self, request):
        return web.json_response(_describe(self._machine(request)))

    async def _delete(self, request):
        self._machine(request).end("removed")
        return web.Response(status=204)

    async def _set_timeout(self, request):
        seconds = (await request.json())["timeout"]
        if seconds > _MAX_TIMEOUT:
            raise _error(web.HTTPBadRequest, "Timeout cannot be greater than 1 hours")
        self._machine(request).expire_in(seconds)
        return web.Response(status=204)

    async def _health(self, request, machine, message):
        return web.Response(status=204)

    def _command(self, machine, message):
        command = self._commands.get((machine.id, message["process"]["pid"]))
        return None if command is None or command.process.exited.is_set() else command

    async def _run(self, request, machine, message):
        config = message["process"]
        process = await machine.start([config["cmd"], *config["args"]], config.get("envs", {}))
        if not message.get("stdin"):
            process.child.stdin.close()
        if milliseconds := request.headers.get("Connect-Timeout-Ms"):
            self._loop.call_later(int(milliseconds) / 1000, process.kill)
        command = self._commands[machine.id, process.pid] = Command(machine, process)
        return await self._follow(request, machine, command, first=True)

    async def _connect(self, request, machine, message):
        return await self._follow(request, machine, self._command(machine, message), first=False)

    async def _follow(self, request, machine, command, first):
        response = web.StreamResponse(headers={"Content-Type": "application/connect+json"})
        with contextlib.suppress(ConnectionError):
            try:
                await response.prepare(request)
                if command is None:
                    await response.write(
                        _envelope({"error": {"code": "not_found", "message": "no process"}}, 2)
                    )
                    return response
                await response.write(_envelope({"event": {"start": {"pid": command.process.pid}}}))
            finally:
                if first:
                    machine.spawn(command.relay())
            command.listeners.add(response)
            self._streams[machine.id].append(lambda: request.transport and request.transport.abort())
            await command.done.wait()
            if machine.ended and request.transport:
                request.transport.abort()
            await response.write(_envelope({"event": {"end": command.end_event()}}) + _envelope({}, 2))
        return response

    async def _send_input(self, request, machine, message):
        data = base64.b64decode(message["input"]["stdin"])
        if command := self._command(machine, message):
            with contextlib.suppress(ConnectionError):
                await command.process.write(data)
                return web.json_response({})
        return web.json_response({"code": "not_found", "message": "no process"}, status=404)

    async def _list_processes(self, request, machine, message):
        running = [process for process in machine.processes if not process.exited.is_set()]
        return web.json_response({"processes": [{"pid": process.pid} for process in running]})


STAND_IN = E2BStandIn
