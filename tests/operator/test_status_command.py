"""What `kubectl kvseal status` asks the pods themselves."""

from kvseal_operator.cluster.api import ApiError


def hit_ratio(space):
    rows = dict(line.split(":", 1) for line in space.plugin("status", "chat").splitlines())
    return rows["Hit ratio"].strip()


def test_the_hit_ratio_is_of_all_pods_tokens_and_says_how_many_pods_are_left_out(simulated):
    simulated.deploy(replicas=2, cache={"store": None})
    assert hit_ratio(simulated) == "no prompts since the pods started"
    first, second = simulated.node.serving()
    for replica, length in ((first, 1000), (first, 1000), (second, 2000)):
        replica.ask("acme", "x" * length)
    assert hit_ratio(simulated) == "25% of 4,000 prompt tokens since the pods started"
    del simulated.node.replicas[second.name]
    assert (
        hit_ratio(simulated) == "50% of 2,000 prompt tokens since the pods started (1 did not say)"
    )


def test_a_user_who_may_not_reach_the_pods_still_gets_the_rest(simulated, monkeypatch):
    def forbid(*_, **__):
        raise ApiError(403, "pods is forbidden")

    simulated.deploy()
    monkeypatch.setattr(simulated.node, "admin_port", forbid)
    assert "the right to get pods/proxy" in hit_ratio(simulated)
    monkeypatch.setattr(type(simulated.api), "list", forbid)
    assert hit_ratio(simulated) == "unknown: pods is forbidden"
