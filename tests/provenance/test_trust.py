"""A hub or a bucket whose certificate comes from a private authority."""

import ssl

import huggingface_hub
import pytest
import trustme

from kvseal.provenance.fetch import fetch
from kvseal.provenance.origins import FetchError
from kvseal.provenance.source import Source

pytestmark = pytest.mark.engine

HUB, BUCKET = Source.parse("hf://acme/llm"), Source.parse("s3://bucket/llm")
FILES = {"model.safetensors": "weights"}


@pytest.fixture
def private_hub(start_hub, tmp_path):
    def start(name):
        authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        authority.cert_pem.write_to_path(tmp_path / "ca.pem")
        authority.issue_cert(name).configure_cert(tls)
        return start_hub(FILES, tls)

    return start


def failure(source, folder):
    with pytest.raises(FetchError) as raised:
        fetch(source, folder)
    return str(raised.value)


def test_a_hubs_private_authority_is_named_and_the_remedy_works(private_hub, tmp_path, monkeypatch):
    private_hub("127.0.0.1")
    assert failure(HUB, tmp_path / "out") == (
        "downloading hf://acme/llm from 127.0.0.1 failed: the TLS certificate is not trusted "
        "(unable to get local issuer certificate); add its authority to the chart's caBundle, "
        "or with no cluster, to the file that SSL_CERT_FILE names"
    )
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    huggingface_hub.close_session()
    fetch(HUB, tmp_path / "out")
    assert (tmp_path / "out/model.safetensors").read_text() == "weights"


def test_a_certificate_for_another_name_is_not_blamed_on_its_authority(
    private_hub, tmp_path, monkeypatch
):
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    private_hub("another.example")
    assert failure(HUB, tmp_path / "out").endswith("certificate is not valid for '127.0.0.1')")


def test_a_buckets_private_authority_is_named(private_hub, tmp_path, monkeypatch):
    settings = {
        "AWS_ENDPOINT_URL": private_hub("127.0.0.1").url,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ACCESS_KEY_ID": "reader",
        "AWS_SECRET_ACCESS_KEY": "secret",
        "AWS_MAX_ATTEMPTS": "1",
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("boto3.DEFAULT_SESSION", None)
    message = failure(BUCKET, tmp_path / "out")
    assert "from 127.0.0.1 failed: the TLS certificate is not trusted" in message
    assert message.endswith("caBundle, or with no cluster, to the file that AWS_CA_BUNDLE names")


def test_a_dead_hub_is_told_from_one_that_is_not_trusted(start_hub, tmp_path):
    start_hub(FILES).__exit__()
    assert failure(HUB, tmp_path / "out").endswith("from 127.0.0.1 failed: Connection refused")
