"""The cluster's programs, from conda-forge."""

import asyncio
from pathlib import Path

from devcluster.setup.cache import Part, cache_root
from devcluster.setup.prometheus import PROMETHEUS

CLUSTER = (
    "bubblewrap 0.11.*",
    "etcd 3.4.*",
    "kubernetes-client 1.34.*",
    "kubernetes-helm 4.*",
    "kubernetes-server 1.34.*",
    "redis-server 8.*",
)


async def _install(specs: tuple[str, ...], prefix: Path) -> None:
    from rattler import Gateway, VirtualPackage, install, solve

    downloads = cache_root() / "conda"
    records = await solve(
        ["conda-forge"],
        specs,
        gateway=Gateway(cache_dir=downloads / "repodata"),
        virtual_packages=VirtualPackage.detect(),
    )
    await install(records, prefix, cache_dir=downloads / "packages")


def _part(name: str, summary: str, download_mb: int, specs: tuple[str, ...]) -> Part:
    return Part(
        name=name,
        summary=f"{summary} from conda-forge",
        download_mb=download_mb,
        recipe="\n".join(specs),
        build=lambda prefix: asyncio.run(_install(specs, prefix)),
    )


PROGRAMS = _part("programs", "Kubernetes, etcd, Helm, Redis and bubblewrap", 190, CLUSTER)
# Valkey's package installs Redis's command names too, so the two cannot share a folder.
VALKEY = _part("valkey", "Valkey", 15, ("valkey-server 9.*",))
S3 = _part("s3", "rclone, which serves a bucket", 25, ("rclone 1.*",))


def program(name: str) -> Path:
    others = {"valkey": VALKEY, "rclone": S3, "prom": PROMETHEUS}
    part = next((part for start, part in others.items() if name.startswith(start)), PROGRAMS)
    return part.ensure() / "bin" / name
