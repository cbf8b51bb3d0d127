"""Commands through a break between the server and a container."""


def test_a_command_runs_once_whether_its_request_or_its_reply_is_lost(relay, start):
    session = start(host=relay.address, direct_socket=False)
    for marker in (b"in-the-request", b"IN-THE-REQUEST"):
        relay.cut_at(marker)
        assert (
            session.exec("echo ran >> runs; echo in-the-request | tr a-z A-Z").stdout == b"IN-THE-REQUEST\n"
        )
    assert (session.exec("cat runs").stdout, relay.cuts, session.generation) == (b"ran\nran\n", 2, 1)
