import asyncio
import socket
import uuid

from executor_server.backends.sockets import accept


async def test_an_accept_that_is_cancelled_as_a_connection_comes_loses_nothing(caplog):
    with socket.socket(socket.AF_UNIX) as listener, socket.socket(socket.AF_UNIX) as caller:
        listener.bind(f"\0{uuid.uuid4()}")
        listener.listen(1)
        listener.setblocking(False)
        accepting = asyncio.create_task(accept(listener))
        await asyncio.sleep(0)
        caller.connect(listener.getsockname())
        # The loop's next turn runs this first, and then the callback of the ready socket.
        asyncio.get_running_loop().call_soon(accepting.cancel)
        await asyncio.wait([accepting])
        assert accepting.cancelled() and not caplog.records
        with await accept(listener) as connection:
            caller.send(b"x")
            assert connection.recv(1) == b"x"
