"""Downloading the files of a model that its fingerprint covers, but for spare weights."""

import functools
import ssl
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from kvseal.provenance import spares
from kvseal.provenance.download import Download
from kvseal.provenance.files import is_weights, matters
from kvseal.provenance.fingerprint import sha256sum
from kvseal.provenance.origins import Bucket, FetchError, Hub, Origin
from kvseal.provenance.source import Source

PARALLEL_FILES = 8
# A safetensors file: the header's length, and the header.
NO_TENSORS = (2).to_bytes(8, "little") + b"{}"
# OpenSSL's codes for a chain that ends at no trusted authority.
UNKNOWN_AUTHORITY = (2, 18, 19, 20, 21)


def fetch(source: Source, folder: Path, *, weights: bool = True) -> str | None:
    """Fill `folder`, and return the commit if the source is a hub. A claim is used in place.

    Files that an earlier call finished are kept, if they are still the source's.
    """
    if source.claim:
        return None
    origin: Origin | None = None
    try:
        origin = Hub(source) if source.scheme == "hf" else Bucket(source)
        listed, commit = origin.list()
        # `matters` admits no empty or dotted step, so no name can lead out of the folder.
        if not (versions := {name: listed[name] for name in filter(matters, listed)}):
            raise FetchError(f"{source} holds no model files")
        with Download(folder) as download:
            if weights:
                _get_model(origin, download, versions)
            else:
                _get_outline(origin, download, versions, folder)
    except FetchError:
        raise
    except Exception as error:
        raise FetchError(_explain(error, source, origin)) from None
    return commit


def _get_model(origin: Origin, download: Download, versions: Mapping[str, str]) -> None:
    left_out = {
        name: sha256
        for name, version in versions.items()
        if spares.is_spare(name, versions)
        and spares.LIST not in versions
        and (sha256 := origin.sha256(name, version))
    }
    wanted = {name: version for name, version in versions.items() if name not in left_out}
    download.keep_only(wanted)
    _get(origin, download, wanted)
    if lines := sha256sum(left_out, left_out):
        download.add(spares.LIST, "", lambda folder: (folder / spares.LIST).write_bytes(lines))


def _get_outline(
    origin: Origin, download: Download, versions: Mapping[str, str], folder: Path
) -> None:
    """Get all but the weights. Engines tell a model's format by their names, so those stay."""
    _get(origin, download, {name: its for name, its in versions.items() if not is_weights(name)})
    for name in versions:
        if name.endswith(".safetensors") and "/" not in name and not (folder / name).exists():
            download.add(name, "", functools.partial(_write_no_tensors, name))


def _write_no_tensors(name: str, folder: Path) -> None:
    (folder / name).write_bytes(NO_TENSORS)


def _get(origin: Origin, download: Download, versions: Mapping[str, str]) -> None:
    def get(name: str, version: str) -> None:
        if not download.has(name, version):
            download.add(name, version, functools.partial(origin.download, name, version))

    with ThreadPoolExecutor(PARALLEL_FILES) as pool:
        list(pool.map(get, versions, versions.values()))
    # A volume whose locks do nothing lets another pod take the folder away in mid-download.
    if not all(map(download.has, versions, versions.values())):
        raise FetchError("another download is using the same folder; try again")


def _explain(error: Exception, source: Source, origin: Origin | None) -> str:
    """Why a download failed. The libraries' messages can quote a signed URL or a proxy's login."""
    failed = f"downloading {source}" + (f" from {origin.host}" if origin else "") + " failed"
    for cause in _causes(error):
        if origin and (refusal := origin.refusal(cause)):
            return refusal
        if isinstance(cause, ssl.SSLCertVerificationError):
            return f"{failed}: {_distrust(cause, source)}"
        if isinstance(cause, OSError) and cause.strerror:
            return f"{failed}: {cause.strerror}"
    return f"{failed}: {type(error).__name__}"


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """An error and those that led to it. The libraries wrap the telling one in their own."""
    while error:
        yield error
        error = error.__cause__ or error.__context__


def _distrust(error: ssl.SSLCertVerificationError, source: Source) -> str:
    cause = f"the TLS certificate is not trusted ({error.verify_message.rstrip('.')})"
    if error.verify_code not in UNKNOWN_AUTHORITY:
        return cause
    setting = "SSL_CERT_FILE" if source.scheme == "hf" else "AWS_CA_BUNDLE"
    return (
        f"{cause}; add its authority to the chart's caBundle, "
        f"or with no cluster, to the file that {setting} names"
    )
