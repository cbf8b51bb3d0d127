"""`secrets=`, against a server on loopback that the test starts."""

import pytest

from sandgate import Sandbox, Secret
from sandgate_conformance.keyed_site import ASK, VALUE, KeyedSite


@pytest.mark.transport
@pytest.mark.needs("tunnel", "host_list")
def test_the_code_uses_a_key_that_it_never_sees(backend, arguments_for, tmp_path):
    with KeyedSite() as site:
        secret = Secret(VALUE, hosts=[site.host], ca=site.write_authority(tmp_path))
        with Sandbox(**arguments_for(backend), secrets={"KEY": secret}, timeout=200) as box:
            result = box.run(f"{ASK}\n[ask({site.url!r}), os.environ['KEY'], repr(os.environ)]")
            assert result.error is None
            echo, placeholder, environment = result.value
            assert (site.last_key, echo) == (f"Bearer {VALUE}", f"Bearer {placeholder}")
            assert VALUE not in environment
            assert list(box.info.limits.network.hosts) == [site.host]
