"""What every engine must do, on live engines that serve the tiny model.

Each suite here is a class, of which tests/vllm and tests/sglang each have a subclass. Each of those
packages gives a `flavour` fixture, which says how its engine is started.

An engine takes long to start, so a package's tests share three, one after the other:

- `stock` has no kvseal. It is the control.
- `first` is sealed. `blocks` uses it, and `restart` puts it out of service.
- `second` takes its place, on the same store, with its processes started as in a pod.

To add a live test, put a file in tests/vllm or tests/sglang, and take the fixture `engine`, which
is the second, or `stock`. `env`, `store`, `tenant` and `salt` go with them. fixtures.py gives the
test its tier, its xdist group and its turn. Leave the engine in service; the policy is put back
for you. A request ends in milliseconds, so hold one in flight with `engine.slowly()`.

A test that needs the engine's own classes goes in any file of tests/*/inside. See inside.py.
kinds.py and fairness.py have those of them that hold for every engine.
"""

import pytest

pytest.register_assert_rewrite(
    *(f"{__name__}.{name}" for name in ("blocks", "kinds", "restart", "stock", "steps")),
    "tests.gate.clients",
)
