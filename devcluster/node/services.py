"""What kube-proxy and the cluster's DNS do: Services by address, by node port and by name."""

import asyncio
import logging
import secrets
from collections.abc import Callable
from functools import partial

from devcluster.node.api import Api, Object
from devcluster.node.network import Network
from devcluster.node.relay import Stream, relay

Port = tuple[str, str, str]  # namespace, Service, port name
Listener = tuple[Port, str | None, int]  # no address means a node port
log = logging.getLogger(__name__)


class Services:
    def __init__(self, api: Api, network: Network, changed: Callable[[], None]) -> None:
        self._api = api
        self._network = network
        self._changed = changed
        self._services: list[Object] = []
        self._headless: list[Object] = []
        self._slices: list[Object] = []
        self._stale = asyncio.Event()

    async def run(self) -> None:
        await asyncio.gather(
            self._api.follow("/api/v1/services", self._set_services),
            self._api.follow("/apis/discovery.k8s.io/v1/endpointslices", self._set_slices),
            self._listen(),
        )

    def hosts(self, namespace: str) -> str:
        """The lines of /etc/hosts that name each Service for a pod in `namespace`."""
        lines = []
        for service in self._services + self._headless:
            name, home = service["metadata"]["name"], service["metadata"]["namespace"]
            names = [f"{name}.{home}{tail}" for tail in (".svc.cluster.local", ".svc", "")]
            names += [name] if home == namespace else []
            lines += [f"{address} {' '.join(names)}\n" for address in self._addresses(service)]
        return "".join(lines)

    def _addresses(self, service: Object) -> list[str]:
        """A Service's own address, or those of a headless one's ready pods."""
        if (address := service["spec"]["clusterIP"]) != "None":
            return [address]
        own = service["metadata"]["namespace"], service["metadata"]["name"]
        return [one for found in self._slices if _service_of(found) == own for one in _ready(found)]

    def _set_services(self, services: list[Object]) -> None:
        self._services = [s for s in services if s["spec"].get("clusterIP", "None") != "None"]
        self._headless = [s for s in services if s["spec"].get("clusterIP") == "None"]
        self._stale.set()
        self._changed()

    def _set_slices(self, slices: list[Object]) -> None:
        self._slices = slices
        self._changed()

    def _wanted(self) -> set[Listener]:
        wanted: set[Listener] = set()
        for service in self._services:
            meta, spec = service["metadata"], service["spec"]
            for port in spec["ports"]:
                name = (meta["namespace"], meta["name"], port.get("name", ""))
                wanted.add((name, spec["clusterIP"], port["port"]))
                if "nodePort" in port:
                    wanted.add((name, None, port["nodePort"]))
        return wanted

    async def _listen(self) -> None:
        servers: dict[Listener, asyncio.Server] = {}
        while await self._stale.wait():
            self._stale.clear()
            wanted = self._wanted()
            for listener in servers.keys() - wanted:
                servers.pop(listener).close()
            for listener in wanted - servers.keys():
                try:
                    servers[listener] = await self._open(*listener)
                except OSError as error:
                    log.error("cannot listen for %s: %s", listener, error)

    async def _open(self, name: Port, address: str | None, port: int) -> asyncio.Server:
        dial = partial(self._dial, name)
        if address is None:
            return await relay(dial, sock=await self._network.listen_outside(port))
        return await relay(dial, host=address, port=port)

    async def _dial(self, name: Port, _client: Stream) -> Stream:
        ready = [
            (address, port["port"])
            for found in self._slices
            for port in found.get("ports") or ()
            if name == (*_service_of(found), port.get("name", ""))
            for address in _ready(found)
        ]
        if not ready:
            raise ConnectionRefusedError
        return await asyncio.open_connection(*secrets.choice(ready))


def _ready(endpoint_slice: Object) -> list[str]:
    endpoints = endpoint_slice.get("endpoints") or ()
    return [one["addresses"][0] for one in endpoints if one["conditions"].get("ready")]


def _service_of(endpoint_slice: Object) -> tuple[str, str]:
    meta = endpoint_slice["metadata"]
    return meta["namespace"], meta.get("labels", {}).get("kubernetes.io/service-name", "")
