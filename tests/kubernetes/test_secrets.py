"""Secrets when another replica takes their session."""

import signal

from sandgate import Sandbox, Secret
from sandgate_conformance.keyed_site import VALUE, KeyedSite
from tests.kubernetes.cluster import Balancer
from tests.kubernetes.test_failover import PROFILE
from tests.secrets.conftest import assert_works
from tests.steps import value


def test_secrets_work_after_their_replica_is_killed(start, tmp_path):
    first, second = start(PROFILE + 'private_addresses = ["127.0.0.1"]\n', 2)
    with KeyedSite() as site, Balancer(first.address, second.address) as service:
        secrets = {"KEY": Secret(VALUE, hosts=[site.host], ca=site.write_authority(tmp_path))}
        with Sandbox("kubernetes", server=service.address, secrets=secrets, retry_seconds=100) as box:
            assert_works(box, site)
            first.stop(signal.SIGKILL)
            assert value(box, "callable(ask)")
            assert_works(box, site)
    assert "secret_used" in second.log and VALUE not in first.log + second.log
