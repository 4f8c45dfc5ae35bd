"""The makers' recipes for one node, as cases for a dry run, once the operator has reviewed them."""

import contextlib
import io
import shlex

import yaml

from devcluster.setup.cache import CHECKOUT
from kvseal_operator.kubectl import main
from kvseal_operator.kubectl.validation import judge
from tests.operator.space import SHARED_STORE, merged

RECIPES = yaml.safe_load((CHECKOUT / "tests" / "operator" / "recipes.yaml").read_text())
STORES = {"with a store": {}, "with no store": {"KVSEAL_STORE_URL": ""}}
# The tiny model, made so that any recipe can split it.
SPLITTABLE = {
    **{"num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 64, "hidden_size": 512},
    **{"num_experts": 8, "max_position_embeddings": 1 << 17},
}


def _imported(recipe):
    with contextlib.redirect_stdout(io.StringIO()) as said:
        assert main(["import", *shlex.split(recipe["command"])]) == 0
    resource = yaml.safe_load(said.getvalue())
    stored = merged(resource, {"spec": {"cache": {"store": {"url": SHARED_STORE}}}})
    assert not [*judge(resource).problems, *judge(stored).problems], recipe["name"]
    return resource["spec"]


def cases(engine, configs=None):
    """Each with the flags and the env that its pods would get. `configs` is by recipe."""
    found = {}
    for recipe in RECIPES:
        spec = _imported(recipe)
        own, config = spec["engine"], SPLITTABLE | (configs or {}).get(recipe["name"], {})
        if own["type"] == engine and own.get("nodes", 1) == 1:
            env = {one["name"]: one["value"] for one in own.get("env", ())}
            env |= {"KVSEAL_DRAFT": "d" * 64} if "draft" in spec["model"] else {}
            for store, more in STORES.items():
                found[f"{recipe['name']}, {store}"] = own["args"], config, env | more
    return found
