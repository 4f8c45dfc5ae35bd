"""One run of a container: a process with its own mounts, PIDs and user, made by bubblewrap."""

import asyncio
import contextlib
import json
import os
import signal
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from devcluster.node.network import entered

# What a base image would provide.
SYSTEM = (
    *("/usr", "/bin", "/sbin", "/lib", "/lib64", "/sys"),
    *("/etc/alternatives", "/etc/ld.so.cache", "/etc/ssl", "/etc/pki", "/etc/ca-certificates"),
)
# As containerd gives. vLLM does not start with so little.
SHM_BYTES = 64 * 2**20
# A kubelet starts a pod's next container, and hears from its runtime, before it can stop this one.
HEAD_START_SECONDS = 0.5


@dataclass(frozen=True)
class Mount:
    source: Path
    target: str
    read_only: bool = True


@dataclass(frozen=True)
class Launch:
    command: list[str]
    env: dict[str, str]
    mounts: list[Mount]
    hostname: str
    directory: str
    user: int
    group: int
    read_only_root: bool
    limits: Sequence[str] = ()

    def arguments(self) -> list[str]:
        words = ["--unshare-user", "--unshare-pid", "--unshare-uts", "--unshare-ipc", "--as-pid-1"]
        words += ["--uid", str(self.user), "--gid", str(self.group), "--cap-drop", "ALL"]
        words += ["--hostname", self.hostname[:63], "--proc", "/proc", "--dev", "/dev"]
        words += ["--size", str(SHM_BYTES), "--tmpfs", "/dev/shm"]  # noqa: S108
        words += ["--dir", "/tmp", "--dir", self.directory, "--chdir", self.directory]  # noqa: S108
        for path in SYSTEM:
            words += ["--ro-bind-try", path, path]
        # A mount must come after any that it sits inside. An image's own folders may lie under one.
        for mount in sorted(self.mounts, key=lambda mount: len(Path(mount.target).parts)):
            words += ["--ro-bind" if mount.read_only else "--bind", str(mount.source), mount.target]
        if self.read_only_root:
            words += ["--remount-ro", "/"]
        return [*words, "--", *self.command]


class Process:
    def __init__(self, bwrap: Path, launch: Launch, namespace: int, log: Path) -> None:
        info, report = os.pipe()
        limited = ["prlimit", *launch.limits] if launch.limits else []
        with log.open("wb") as output, entered(namespace):
            self._bwrap = subprocess.Popen(
                [*limited, bwrap, "--info-fd", str(report), *launch.arguments()],
                env=launch.env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[report],
            )
        os.close(report)
        with os.fdopen(info) as lines:
            self._pid: int | None = json.loads(lines.read() or "{}").get("child-pid")
        self._exited = asyncio.Event()
        self._exit = os.pidfd_open(self._bwrap.pid)
        asyncio.get_running_loop().add_reader(self._exit, self._reap)
        self._starting = asyncio.create_task(self._get_under_way())

    def _reap(self) -> None:
        asyncio.get_running_loop().remove_reader(self._exit)
        os.close(self._exit)
        self._bwrap.wait()
        self._exited.set()

    async def under_way(self) -> None:
        await asyncio.shield(self._starting)

    async def _get_under_way(self) -> None:
        """Until the command runs, the first process is bubblewrap's, which drops a SIGTERM."""
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            while self._name() == "bwrap":
                await asyncio.sleep(0.01)
            await asyncio.sleep(HEAD_START_SECONDS)

    def _name(self) -> str:
        return Path(f"/proc/{self._pid}/comm").read_text().strip()

    async def wait(self) -> int:
        await self._exited.wait()
        return self._bwrap.returncode

    def send(self, number: signal.Signals) -> None:
        if self._pid and not self._exited.is_set():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid, number)
