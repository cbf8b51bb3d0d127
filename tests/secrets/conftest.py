import pytest

from sandgate import Secret
from sandgate_conformance.keyed_site import ASK, VALUE, KeyedSite
from tests.steps import value


@pytest.fixture
def site():
    with KeyedSite() as site:
        yield site


@pytest.fixture
def secrets(site, tmp_path):
    return {"KEY": Secret(VALUE, hosts=[site.host], ca=site.write_authority(tmp_path))}


def assert_works(box, site, key=VALUE):
    site.requests.clear()
    assert value(box, f"{ASK}\nask({site.url!r})") == "Bearer sandgate-KEY-placeholder"
    assert site.last_key == f"Bearer {key}"
