"""Which changes wake the operator. Elsewhere, its periodic look would hide a missing watch."""

import asyncio

from kvseal_operator.cluster.watch import watch
from tests.operator.space import PATIENCE

CHILDREN = {"Secret": {}, "ConfigMap": {}, "Service": {"spec": {"ports": [{"port": 80}]}}}


def test_a_child_or_a_purge_names_its_resource_and_no_other_secret_is_watched(shared_space):
    space = shared_space

    def change_things():
        # It comes first, so it would have arrived by the time that the other Secret has.
        space.create("Secret", "watched-not", {"kvseal.io/part-of": "a-stranger"})
        for kind, fields in CHILDREN.items():
            ours = {"app.kubernetes.io/managed-by": "kvseal", "kvseal.io/part-of": kind.lower()}
            space.create(kind, "watched", ours, **fields)
        space.create("CachePurge", "watched", spec={"target": "purged", "reason": "x", "all": True})

    async def woken():
        keys, names = asyncio.Queue(), set()
        watching = asyncio.create_task(watch(space.api, [space.name], keys.put_nowait))
        try:
            async with asyncio.timeout(PATIENCE):
                assert await keys.get() == (space.name, "chat")
                change_things()
                while not names >= {"purged", *map(str.lower, CHILDREN)}:
                    names.add((await keys.get())[1])
        finally:
            watching.cancel()
            await asyncio.wait([watching])
        return names

    assert "a-stranger" not in asyncio.run(woken())
    for kind in (*CHILDREN, "CachePurge"):
        space.delete(kind, "watched")
