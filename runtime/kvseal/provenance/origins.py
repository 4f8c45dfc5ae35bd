"""The hub and the bucket: what files each has, and how to get one."""

import functools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Protocol
from urllib.parse import urlsplit

from kvseal.core.errors import KvsealError
from kvseal.provenance.source import Source

HUB_SECONDS = 60
SHA256 = re.compile("[0-9a-f]{64}")


class FetchError(KvsealError):
    """A model could not be downloaded. The message holds no credential."""


class Origin(Protocol):
    @property
    def host(self) -> str | None:
        """The server that is asked first."""

    def list(self) -> tuple[Mapping[str, str], str | None]:
        """Each file's name with a version that changes when it does, and the commit, if any."""

    def sha256(self, name: str, version: str) -> str | None:
        """A file's hash, if it can be had without the file."""

    def download(self, name: str, version: str, folder: Path) -> None:
        """Write `folder / name`. It may leave other things in the folder."""

    def refusal(self, error: BaseException) -> str | None:
        """What the server answered, if the error is an answer."""


class Hub:
    def __init__(self, source: Source) -> None:
        from huggingface_hub import HfApi

        self._api, self._source = HfApi(), source

    @property
    def host(self) -> str | None:
        return urlsplit(self._api.endpoint).hostname

    def list(self) -> tuple[Mapping[str, str], str]:
        from huggingface_hub.errors import HfHubHTTPError

        source = self._source
        describe = functools.partial(self._api.model_info, source.location, timeout=HUB_SECONDS)
        try:
            info = describe(revision=source.revision)
        except HfHubHTTPError as error:
            # A mirror may list only the main branch, which will do while it is at that commit.
            if error.response.status_code != 404 or not source.revision:
                raise
            if (info := describe()).sha != source.revision:
                raise
        if not info.sha:
            raise FetchError(f"the hub names no commit for {source}")
        return {file.rfilename: info.sha for file in info.siblings or ()}, info.sha

    def sha256(self, name: str, version: str) -> str | None:
        """A large file's ETag is its SHA-256, on mirrors too. Their listings often lack it."""
        from huggingface_hub import hf_hub_url

        url = hf_hub_url(self._source.location, name, revision=version)
        etag = self._api.get_hf_file_metadata(url=url, timeout=HUB_SECONDS).etag
        return etag if SHA256.fullmatch(etag or "") else None

    def download(self, name: str, version: str, folder: Path) -> None:
        self._api.hf_hub_download(self._source.location, name, revision=version, local_dir=folder)

    def refusal(self, error: BaseException) -> str | None:
        from huggingface_hub.errors import HfHubHTTPError

        if not isinstance(error, HfHubHTTPError):
            return None
        status = error.response.status_code
        advice = "; check the name, and HF_TOKEN if it is private" if status < 405 else ""
        return f"the hub answered {status} for {self._source}{advice}"


class Bucket:
    def __init__(self, source: Source) -> None:
        import boto3

        self._s3, self._source = boto3.client("s3"), source
        self._bucket = source.location.partition("/")[0]
        self._prefix = f"{source.path}/".lstrip("/")

    @property
    def host(self) -> str | None:
        return urlsplit(str(self._s3.meta.endpoint_url)).hostname

    def list(self) -> tuple[Mapping[str, str], None]:
        paginator = self._s3.get_paginator("list_objects_v2")
        versions = {
            found["Key"].removeprefix(self._prefix): (
                f"{found.get('ETag')} {found.get('Size')} {found.get('LastModified')}"
            )
            for page in paginator.paginate(Bucket=self._bucket, Prefix=self._prefix)
            for found in page.get("Contents", ())
        }
        return versions, None

    def sha256(self, name: str, version: str) -> None:
        """S3 has no SHA-256 of a whole file that was uploaded in parts."""

    def download(self, name: str, version: str, folder: Path) -> None:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        self._s3.download_file(self._bucket, self._prefix + name, str(folder / name))

    def refusal(self, error: BaseException) -> str | None:
        from botocore.exceptions import ClientError

        if not isinstance(error, ClientError):
            return None
        return f"the bucket answered {error.response['Error']['Code']} for {self._source}"
