"""A replica of two nodes, without Kubernetes, that the conformance suite takes for one engine."""

import contextlib
import os
import subprocess
import tempfile
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from prometheus_client.multiprocess import MultiProcessCollector

from tests.conformance.flavour import FORKING
from tests.sglang import pod as sglang
from tests.support.processes import eventually, running
from tests.vllm import pod as vllm

RANKS = (0, 1)
# Or SGLang would want a NUMA node for each rank.
CORES = ",".join(map(str, os.sched_getaffinity(0)))
SHARED_CORES = {"SGLANG_CPU_OMP_THREADS_BIND": f"{CORES}|{CORES}"}
# vLLM's CPU stages pass tensors on only when they are compiled, if only in name.
STAGES = ("--pipeline-parallel-size=2", "--no-enforce-eager")
STAGES += ('--compilation-config={"mode":2,"backend":"eager"}',)


@dataclass(frozen=True)
class TwoNodes:
    """Faults are planted on the worker, and pools are read on both."""

    worker: subprocess.Popen = field(kw_only=True)
    worker_log: Path = field(kw_only=True)
    scratch: Path = field(kw_only=True)

    def inspect(self, *call, rank=None):
        if call[0] == "found_in_blocks":
            return sum(super(TwoNodes, self).inspect(*call, rank=one) for one in RANKS)
        return super().inspect(*call, rank=int(call[0] == "plant") if rank is None else rank)

    def pool(self):
        one, other = (super(TwoNodes, self).pool(rank) for rank in RANKS)
        return {block: (one.get(block), other.get(block)) for block in one | other}

    def status(self):
        status = super().status()
        self.__dict__["workers"] = status.pop("workers")
        return status

    def metric(self, name, **labels):
        """Each rank moves its own entries, so of hits and writes it gives a rank's share."""
        shown = partial(super().metric, name, **labels)
        if not name.startswith("kv_"):
            return shown()
        eventually(lambda: shown() == self._counted_by_processes(name, labels))
        return shown() / (len(RANKS) if name in ("kv_hit_total", "kv_write_total") else 1)

    def _counted_by_processes(self, name, labels):
        files = map(str, self.scratch.glob("*/kvseal-metrics-*/counter_[0-9]*.db"))
        samples = (one for family in MultiProcessCollector.merge(files) for one in family.samples)
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )

    def healthy(self):
        if self.worker.poll() is not None and self.process.poll() is None:
            raise RuntimeError(f"the worker has stopped:\n{self.worker_log.read_text()[-8000:]}")
        return super().healthy()


@dataclass(frozen=True)
class Vllm(TwoNodes, vllm.Engine):
    pass


@dataclass(frozen=True)
class Sglang(TwoNodes, sglang.Engine):
    pass


def node_env(rank):
    return {
        "KVSEAL_NODES": "2",
        "KVSEAL_NODE_RANK": str(rank),
        "KVSEAL_LEADER": "127.0.0.1",
    } | SHARED_CORES


@contextlib.contextmanager
def two_nodes(launcher, client, args, socket_path, log, env):
    scratch = Path(tempfile.mkdtemp(dir=socket_path.parent))
    envs = [env | FORKING | node_env(rank) | {"TMPDIR": f"{scratch}/{rank}"} for rank in RANKS]
    for rank in RANKS:
        (scratch / str(rank)).mkdir()
    worker_log = log.with_suffix(".worker")
    with running(launcher(scratch / "unused.sock", *args), worker_log, envs[1]) as worker:
        client = partial(client, worker=worker, worker_log=worker_log, scratch=scratch)
        with vllm.serving(launcher(socket_path, *args), socket_path, log, envs[0], client) as one:
            yield one


def shape(flavour, launcher, client, *args):
    first = partial(two_nodes, launcher, client, args)
    more = ("--disable-overlap-schedule",) if client is Sglang else ()
    return replace(flavour, first=first, second=partial(two_nodes, launcher, client, args + more))


# Tensor parallelism takes the suite in `on_cluster`.
SHAPES = {
    "vllm-pipeline": shape(vllm.VLLM, vllm.launcher, Vllm, *STAGES),
    "sglang-pipeline": shape(sglang.SGLANG, sglang.launcher, Sglang, "--pp-size=2"),
}
