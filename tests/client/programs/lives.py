"""Programs that use Sandgate and then end in some way. Each prints "ready" and waits for a line first."""

import asyncio
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time

import sandgate
from sandgate import errors


def ready():
    """Let the test see which processes there are."""
    print("ready", flush=True)
    sys.stdin.readline()


def raises(kind, function, *arguments):
    try:
        function(*arguments)
    except kind as error:
        return error
    raise AssertionError(f"no {kind.__name__}")


def in_background(executor):
    started = threading.Event()
    executor.on_output = lambda text: started.set()

    def step():
        raises(errors.SandgateError, executor, "print()\nwhile True: pass")

    threading.Thread(target=step, daemon=True).start()
    started.wait()


def start():
    executor = sandgate.SandboxExecutor("process", progress=False)
    executor("x = 1")
    return executor


def cleanup():
    with start():
        ready()


def no_cleanup():
    global idle, busy, session
    idle, busy = start(), start()
    in_background(busy)
    session = asyncio.run(sandgate.AsyncClient().create_session("process", progress=False))
    asyncio.run(session.run("1"))
    ready()


def killed():
    executor = start()
    in_background(executor)
    ready()
    os.kill(os.getpid(), signal.SIGKILL)


def forks():
    executor, stop = start(), threading.Event()

    def keep_busy():
        while not stop.wait(0.001):
            assert executor("x").output == 1

    def child():
        raises(errors.ForkedError, executor, "x = 2")
        raises(errors.ForkedError, executor.interrupt)
        executor.cleanup()
        assert start()("x + 1").output == 2

    busy = threading.Thread(target=keep_busy)
    busy.start()
    if not (pid := os.fork()):
        child()
        sys.exit()
    assert os.waitpid(pid, 0)[1] == 0
    stop.set()
    busy.join()

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert process.exitcode == 0
    # gRPC's threads run in the child until its exec, and abort it if they find their descriptors closed.
    subprocess.run([sys.executable, "-c", ""], preexec_fn=os.getpid, close_fds=False, check=True)
    assert executor("x").output == 1
    ready()


def loops():
    client = sandgate.AsyncClient()
    session = asyncio.run(client.create_session("process", progress=False))
    done = []

    async def work(n):
        async with sandgate.AsyncClient() as own:
            for _ in range(20):
                result, listed = await asyncio.gather(session.run(str(n)), own.list_sessions())
                assert (result.value, len(listed)) == (n, 1)
        done.append(n)

    threads = [threading.Thread(target=asyncio.run, args=(work(n),)) for n in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(done) == [0, 1, 2]
    ready()


def ctrl_c():
    # A shell starts background jobs with SIGINT ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    executor = start()

    def press(after=0.0):
        # To the whole group, as a terminal does.
        threading.Timer(after, os.killpg, (0, signal.SIGINT)).start()

    def survives(function, *arguments):
        raises(KeyboardInterrupt, function, *arguments)
        assert executor("x").output == 1

    def pressed_during(after, function, *arguments):
        press(after)
        while True:
            function(*arguments)

    executor.send_tools({"press": press, "hang": lambda: time.sleep(600), "big": lambda: bytes(30_000_000)})
    survives(executor, "press(0.1)\nwhile True: pass")
    survives(executor, "press(0.1)\nhang()")
    survives(executor, "press(0.05)\nwhile True: big()")
    survives(pressed_during, 0.1, lambda: executor.send_variables({"v": os.urandom(8) + bytes(30_000_000)}))
    survives(pressed_during, 0.1, executor.write_file, "f", bytes(30_000_000))
    executor.on_output = len
    for n in range(20):
        survives(executor, "press(0.01)\nwhile True: print('flood', flush=True)")
        survives(pressed_during, 0.005 + n % 20 / 5000, executor, "x")
    ready()


def server_dies():
    executor = start()
    os.kill(executor("import os\nos.getppid()").output, signal.SIGKILL)
    assert "embedded Sandgate server ended" in str(raises(errors.ServerUnavailableError, executor, "x"))
    executor.reset()
    assert executor("2").output == 2
    ready()


if __name__ == "__main__":
    globals()[sys.argv[1]]()
