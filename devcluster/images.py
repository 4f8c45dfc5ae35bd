"""The images that the dev cluster knows, and the local environments that stand for them."""

import hashlib
import os
import subprocess
import sys
from pathlib import Path

from devcluster.node.images import Image
from devcluster.setup import engine, released, sglang
from devcluster.setup.cache import CHECKOUT, Part, uv
from devcluster.setup.makers import VERSION, release
from devcluster.setup.models import MODELS
from devcluster.setup.programs import program

KVSEAL = "localhost/kvseal:dev"
RELEASED = f"localhost/kvseal:{released.VERSION}"
VLLM = f"vllm/vllm-openai-cpu:v{engine.VERSION}"
SGLANG = f"lmsysorg/sglang:v{sglang.VERSION}-xeon"
REDIS = "redis:8"
PROMETHEUS = "prom/prometheus:v2.53.3"

ARCHITECTURES = ["LlamaForCausalLM"]
VLLM_CACHE = "/tmp/vllm"  # noqa: S108

CERTIFICATES = ("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE")
HUB_SETTINGS = (
    "HF_ENDPOINT",
    "HF_HUB_DISABLE_XET",
    "HF_HUB_DOWNLOAD_TIMEOUT",
    "HF_HUB_ETAG_TIMEOUT",
)


def _install_dependencies(prefix: Path) -> None:
    uv("venv", "--quiet", "--python", sys.executable, prefix)
    pins = prefix / "requirements.txt"
    uv("export", "--quiet", "--frozen", "--no-dev", "--no-emit-project", "--output-file", pins)
    uv("pip", "install", "--quiet", "--python", prefix, "--compile-bytecode", "-r", pins)


DEPENDENCIES = Part(
    name="image",
    summary="the dependencies of kvseal's own image",
    download_mb=0,
    recipe=f"{(CHECKOUT / 'uv.lock').read_text()} {engine.PYTHON}",
    build=_install_dependencies,
)


def _inspect_models(folder: Path, **more: str) -> None:
    (folder / "modelinfos").mkdir()
    script = (
        "from vllm import ModelRegistry\n"
        f"for name in {ARCHITECTURES}: ModelRegistry.models[name].inspect_model_cls()"
    )
    env = {"HOME": str(folder), "VLLM_CACHE_ROOT": str(folder)} | engine.ENGINE_ENV | more
    python = engine.engine_prefix() / "bin" / "python"
    subprocess.run([python, "-c", script], env=env, check=True, stdout=subprocess.DEVNULL)


# Without its cached answer, each engine asks a new process, which imports all of vLLM to say.
MODEL_INFOS = Part(
    name="modelinfos",
    summary="vLLM's notes on the models' architectures",
    download_mb=0,
    recipe=f"{engine.chosen_engine() or engine.ENGINE.digest} {ARCHITECTURES}",
    build=_inspect_models,
)


def makers_model_infos(version: str) -> Part:
    makers = release(version)
    return Part(
        name="makers-modelinfos",
        summary=f"the same notes, by the makers' vLLM {version}",
        download_mb=0,
        recipe=f"{MODEL_INFOS.recipe} {makers.digest}",
        build=lambda folder: _inspect_models(folder, PYTHONPATH=str(makers.ensure())),
    )


MAKERS_MODEL_INFOS = makers_model_infos(VERSION)


def _digest(*facts: object) -> str:
    return "sha256:" + hashlib.sha256(repr(facts).encode()).hexdigest()


def _path(*prefixes: Path) -> str:
    return ":".join([*(f"{prefix}/bin" for prefix in prefixes), "/usr/bin", "/bin"])


def _packages(prefix: Path) -> list[str]:
    return sorted(path.name for path in prefix.glob("lib/*/site-packages/*.dist-info"))


def python_of(prefix: Path) -> list[str]:
    """An environment, and the interpreter that it links to, by whichever name."""
    interpreter = prefix / "bin" / "python"
    homes = {str(interpreter.resolve().parents[1])}
    while interpreter.is_symlink():
        interpreter = interpreter.parent / interpreter.readlink()
        homes.add(str(interpreter.parents[1]))
    return sorted({str(prefix), *homes} - {"/", "/usr", "/usr/local"})


def kvseal_image(state: Path) -> Image:
    """The checkout's wheel. A fetch finds the demo's models, if they are cached, in the image."""
    base, wheel = DEPENDENCIES.ensure(), state / "image"
    hub = {"HF_HUB_CACHE": str(MODELS.path)} if MODELS.cached else {}
    install = ("pip", "install", "--quiet", "--no-deps", "--compile-bytecode", "--reinstall")
    uv(*install, "--python", base, "--target", wheel, CHECKOUT)
    passed = {name: os.environ[name] for name in CERTIFICATES + HUB_SETTINGS if name in os.environ}
    trusted = [passed[name] for name in CERTIFICATES if Path(passed.get(name, "/none")).exists()]
    return Image(
        name=KVSEAL,
        digest=_digest(next(wheel.glob("kvseal-*/RECORD")).read_text()),
        paths=[*python_of(base), str(wheel), *hub.values()]
        + [path for path in trusted if not path.startswith(("/etc/ssl/", "/etc/pki/", "/usr/"))],
        env={"PATH": _path(wheel, base), "PYTHONPATH": str(wheel)} | hub | passed,
        entrypoint=["kvseal"],
        user=65532,
    )


def released_image() -> Image:
    prefix = released.RELEASED.ensure() / "env"
    return Image(
        name=RELEASED,
        digest=_digest(released.COMMIT),
        paths=python_of(prefix),
        env={"PATH": _path(prefix)},
        entrypoint=["kvseal"],
        user=65532,
    )


def vllm_image() -> Image:
    prefix = engine.engine_prefix()
    return Image(
        name=VLLM,
        digest=_digest(_packages(prefix)),
        paths=python_of(prefix),
        env={"PATH": _path(prefix), "VLLM_CACHE_ROOT": VLLM_CACHE} | engine.ENGINE_ENV,
        entrypoint=["vllm", "serve"],
        placed={f"{VLLM_CACHE}/modelinfos": str(MODEL_INFOS.ensure() / "modelinfos")},
    )


def sglang_image() -> Image:
    prefix = sglang.sglang_prefix()
    return Image(
        name=SGLANG,
        digest=_digest(_packages(prefix)),
        paths=python_of(prefix),
        env={"PATH": _path(prefix)} | sglang.SGLANG_ENV | sglang.few_models_env(),
    )


def redis_image() -> Image:
    return program_image(REDIS, "redis-server")


def program_image(name: str, entrypoint: str) -> Image:
    prefix = program(entrypoint).parents[1]
    return Image(
        name=name,
        digest=_digest(prefix.name),
        paths=[str(prefix)],
        env={"PATH": _path(prefix)},
        entrypoint=[entrypoint],
    )
