import http.client
import ssl

import pytest
import trustme

from tests.gate.rig import started
from tests.support.processes import eventually

pytestmark = pytest.mark.engine


def issue(folder):
    """Write a new authority's certificate for the gate, and return a context that trusts it."""
    authority = trustme.CA()
    certificate = authority.issue_cert("127.0.0.1")
    certificate.cert_chain_pems[0].write_to_path(folder / "tls.crt")
    certificate.private_key_pem.write_to_path(folder / "tls.key")
    return ssl.create_default_context(cadata=authority.cert_pem.bytes().decode())


def test_clients_get_tls_with_the_newest_certificate_that_loads(tmp_path):
    first = issue(tmp_path)
    with started("--tls", tmp_path) as gate:
        with pytest.raises((ConnectionError, http.client.HTTPException)):
            gate.ask()
        gate.tls = first
        assert gate.ask().status == 200
        (tmp_path / "tls.key").write_text("half written")
        eventually(lambda: "keeping the last certificate" in gate.log_text())
        assert gate.ask().status == 200
        gate.tls = issue(tmp_path)
        eventually(lambda: gate.ask().status == 200)
