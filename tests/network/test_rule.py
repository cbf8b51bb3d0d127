import pytest

from executor_server.network_rule import MAX_HOSTS, NetworkRule


@pytest.mark.parametrize(
    ("written", "canonical"),
    [
        (" Example.COM. ", "example.com"),
        ("*.example.com:8443", "*.example.com:8443"),
        ("bücher.example", "xn--bcher-kva.example"),
        ("example。com。", "example.com"),
        ("0:0:0:0:0:0:0:1", "::1"),
        ("[::1]:80", "[::1]:80"),
        ("10.0.0.5:80", "10.0.0.5:80"),
    ],
)
def test_a_host_has_one_spelling(written, canonical):
    rule = NetworkRule.parse([written, canonical])
    assert rule.setting == [canonical]
    assert NetworkRule.parse(rule.setting) == rule


@pytest.mark.parametrize(
    "entry",
    [
        *("", "*", "*.", "a.*.com", "*example.com", "https://example.com", "example.com/path", "a b", "a..b"),
        *(
            "user@example.com",
            "a\x00.com",
            "a\n.com",
            "a.com:0",
            "a.com:65536",
            "a.com:",
            "[a.com]",
            "a" * 64,
        ),
        *("10.0.0.0/8", "127.1", "2130706433", "0x7f000001", "0177.0.0.1", "*.0.0.1", "fe80::1%eth0"),
    ],
)
def test_a_bad_host_is_refused_with_the_right_form(entry):
    with pytest.raises(ValueError, match="with no scheme or path"):
        NetworkRule.parse([entry])


def test_a_string_is_not_read_as_a_list_of_letters():
    with pytest.raises(ValueError, match=r"Write \['localhost'\]"):
        NetworkRule.parse("localhost")


def test_the_list_is_bounded():
    hosts = [f"h{number}.example" for number in range(MAX_HOSTS + 1)]
    assert len(NetworkRule.parse(hosts[1:]).hosts) == MAX_HOSTS
    with pytest.raises(ValueError, match="over the limit of 100"):
        NetworkRule.parse(hosts)


@pytest.mark.parametrize(
    ("host", "port", "allowed"),
    [
        ("A.example.", 1, True),
        ("sub.a.example", 1, False),
        ("xa.example", 1, False),
        ("a.example.evil.test", 1, False),
        ("x.y.b.example", 1, True),
        ("b.example", 1, False),
        ("xb.example", 1, False),
        (".b.example", 1, False),
        ("evil.test\x00.b.example", 1, False),
        ("evil.test/.b.example", 1, False),
        ("c.example", 443, True),
        ("c.example", 80, False),
    ],
)
def test_matching(host, port, allowed):
    assert NetworkRule.parse(["a.example", "*.b.example", "c.example:443"]).allows(host, port) is allowed


@pytest.mark.parametrize(("setting", "closed"), [(False, True), ([], True), (True, False)])
def test_closed_and_open(setting, closed):
    rule = NetworkRule.parse(setting)
    assert (rule.closed, rule.allows("a.example", 80), rule.setting) == (closed, not closed, not closed)


@pytest.mark.parametrize(
    ("own", "ceiling", "within"),
    [
        (False, False, True),
        (True, True, True),
        (["a.example"], True, True),
        (["a.example"], False, False),
        (True, ["*.example"], False),
        (["a.example:80", "*.b.example"], ["*.example"], True),
        (["*.example"], ["*.example"], True),
        (["*.example"], ["a.example"], False),
        (["a.example"], ["a.example:80"], False),
        (["a.example", "b.test"], ["*.example"], False),
    ],
)
def test_ceilings(own, ceiling, within):
    assert NetworkRule.parse(own).within(NetworkRule.parse(ceiling)) is within
