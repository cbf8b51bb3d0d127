import pytest

from tests.guest.conftest import NEW, OLDEST, find_python
from tests.guest.peer import Peer
from tests.guest.state.requests import load, save


@pytest.fixture(scope="module", params=[OLDEST, pytest.param(NEW, marks=pytest.mark.slow)])
def python(request):
    return find_python(request.param)


@pytest.fixture(scope="module")
def other(python, folders):
    with Peer(next(folders), python) as peer:
        yield peer


@pytest.fixture(scope="module")
def blank(other):
    return save(other)[0]


@pytest.fixture
def source(guest, blank):
    load(guest, blank)
    return guest


@pytest.fixture
def target(other, blank):
    load(other, blank)
    return other


@pytest.fixture
def box(inline, blank):
    """A guest whose checkpoints are by value."""
    load(inline, blank)
    return inline
