"""One pod, from its arrival on the node until it is deleted."""

import asyncio
import contextlib
import shutil
from collections.abc import Callable

from devcluster.node.api import NotYet, Object, timestamp
from devcluster.node.container import Container
from devcluster.node.images import Image, pull
from devcluster.node.launch import Host, plan_launch
from devcluster.node.network import Sandbox
from devcluster.node.process import Mount, Process
from devcluster.node.volumes import Volumes

# A kubelet refreshes volumes about this often, and at once when the pod itself changes.
REFRESH_SECONDS = 60
ETC = {
    "passwd": "root:x:0:0::/root:/bin/sh\n",
    "nsswitch.conf": "hosts: files\n",
    "host.conf": "multi on\n",  # a headless Service has a line for each pod
}


class Pod:
    def __init__(self, host: Host, manifest: Object, hosts: Callable[[str], str]) -> None:
        self.manifest = manifest
        self.namespace, self.name = manifest["metadata"]["namespace"], manifest["metadata"]["name"]
        self._host = host
        self._hosts = hosts
        self._path = f"/api/v1/namespaces/{self.namespace}/pods/{self.name}"
        self._folder = host.folder / manifest["metadata"]["uid"]
        self._folder.mkdir(parents=True)
        self._volumes = Volumes(host.api, self._folder / "volumes")
        self._changed, self._edited, self._deleted = (asyncio.Event() for _ in range(3))
        self._grace: int = manifest["spec"]["terminationGracePeriodSeconds"]
        self._sandbox: Sandbox | None = None
        self._finished = False
        self._since: dict[tuple[str, bool], str] = {}
        self._started = timestamp()
        self.init, self.main = (
            [
                Container(spec, self._folder, self._changed.set)
                for spec in manifest["spec"].get(kind, ())
            ]
            for kind in ("initContainers", "containers")
        )

    def observe(self, manifest: Object | None) -> None:
        """Take note of the pod as the API server now has it, if it has it at all."""
        if manifest is None or "deletionTimestamp" in manifest["metadata"]:
            self._grace = manifest["metadata"]["deletionGracePeriodSeconds"] if manifest else 0
            self._deleted.set()
        elif manifest["metadata"].get("annotations") != self.manifest["metadata"].get(
            "annotations"
        ):
            self._edited.set()
        self.manifest = manifest or self.manifest

    def write_hosts(self) -> None:
        if self._sandbox and not self._deleted.is_set():
            own = f"127.0.0.1 localhost\n{self._sandbox.ip} {self.name}\n"
            (self._folder / "hosts").touch()
            # In place, because it is mounted; and never empty, because it may be being read.
            with (self._folder / "hosts").open("r+") as hosts:
                hosts.write(own + self._hosts(self.namespace))
                hosts.truncate()

    async def run(self, sandbox: Sandbox) -> None:
        self._sandbox = sandbox
        self.write_hosts()
        for name, text in ETC.items():
            (self._folder / name).write_text(text)
        async with asyncio.TaskGroup() as tasks:
            reporting = tasks.create_task(self._report())
            living = tasks.create_task(self._live(sandbox))
            await self._deleted.wait()
            self._changed.set()
            await asyncio.gather(*(c.stop(sandbox.ip, self._grace) for c in self.init + self.main))
            await living
            reporting.cancel()
        await self._write_status()
        uid = self.manifest["metadata"]["uid"]
        await self._host.api.call(
            "DELETE", self._path, {"gracePeriodSeconds": 0, "preconditions": {"uid": uid}}
        )
        sandbox.close()
        await asyncio.to_thread(shutil.rmtree, self._folder, ignore_errors=True)

    async def _live(self, sandbox: Sandbox) -> None:
        while not self._deleted.is_set() and not await self._mount():
            await asyncio.sleep(1)
        refreshing = asyncio.create_task(self._refresh())
        restart = self.manifest["spec"]["restartPolicy"]
        for container in self.init:
            policy = "Never" if restart == "Never" else "OnFailure"
            await container.run(self._start, sandbox.ip, policy, self._grace)
            if container.exit_code != 0:
                break
            container.update(ready=True)
        else:
            await asyncio.gather(
                *(c.run(self._start, sandbox.ip, restart, self._grace) for c in self.main)
            )
        refreshing.cancel()
        self._finished = True
        self._changed.set()

    async def _mount(self) -> bool:
        try:
            await self._volumes.sync(self.manifest)
        except NotYet as obstacle:
            (self.init + self.main)[0].wait_for(NotYet("ContainerCreating", str(obstacle)))
            return False
        return True

    async def _refresh(self) -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._edited.wait(), REFRESH_SECONDS)
            self._edited.clear()
            # A kubelet leaves a stopping pod's volumes as they are.
            if self._deleted.is_set():
                return
            with contextlib.suppress(NotYet):
                await self._volumes.sync(self.manifest)

    async def _start(self, container: Container) -> tuple[Image, Process]:
        assert self._sandbox  # noqa: S101
        image = pull(self._host.registry, container.spec["image"])
        files = [Mount(self._folder / name, f"/etc/{name}") for name in ("hosts", *ETC)]
        files.append(Mount(container.message, container.spec["terminationMessagePath"], False))
        pod = self.manifest | {"status": {"podIP": self._sandbox.ip}}
        launch = await plan_launch(self._host, pod, container.spec, image, self._volumes, files)
        container.message.write_text("")
        if container.log.exists():
            container.log.replace(container.previous_log)
        return image, Process(self._host.bwrap, launch, self._sandbox.namespace, container.log)

    async def _report(self) -> None:
        written = None
        self._changed.set()
        while await self._changed.wait():
            self._changed.clear()
            if (status := repr(self._status())) != written:
                written = status
                await self._write_status()

    async def _write_status(self) -> None:
        patch = {"metadata": {"uid": self.manifest["metadata"]["uid"]}, "status": self._status()}
        await self._host.api.call("PATCH", f"{self._path}/status", patch)

    def _status(self) -> Object:
        initialized = all(container.exit_code == 0 for container in self.init)
        ready = all(container.status["ready"] for container in self.main)
        if self._finished:
            phase = "Succeeded" if all(c.exit_code == 0 for c in self.main) else "Failed"
        else:
            phase = "Running" if all(c.status["imageID"] for c in self.main) else "Pending"
        conditions = {"Initialized": initialized, "ContainersReady": ready, "Ready": ready}
        # Nothing in this cluster sets a readiness gate's condition.
        conditions["Ready"] &= not self.manifest["spec"].get("readinessGates")
        self._since = {key: self._since.get(key) or timestamp() for key in conditions.items()}
        return {
            "phase": phase,
            "startTime": self._started,
            "podIP": self._sandbox and self._sandbox.ip,
            "conditions": [
                {"type": kind, "status": str(holds), "lastTransitionTime": since}
                for (kind, holds), since in self._since.items()
            ],
            "initContainerStatuses": [container.status for container in self.init],
            "containerStatuses": [container.status for container in self.main],
        }
