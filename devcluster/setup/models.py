"""The small real models that the demo serves, and the tiny made-up one that the tests do."""

from pathlib import Path

from devcluster.setup import tiny
from devcluster.setup.cache import Part

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OTHER_MODEL = "distilbert/distilgpt2"
SUFFIXES = (".json", ".safetensors", ".txt")


def _download(hub_cache: Path) -> None:
    from huggingface_hub import HfApi, hf_hub_download

    # One answer names the commit and its files. `snapshot_download` asks again, for the commit's
    # tree, which a mirror may not list.
    for repo in (MODEL, OTHER_MODEL):
        info = HfApi().model_info(repo, timeout=60)
        for name in (file.rfilename for file in info.siblings or ()):
            if name.endswith(SUFFIXES) and "/" not in name:
                hf_hub_download(repo, name, revision=info.sha, cache_dir=hub_cache)


MODELS = Part(
    name="models",
    summary=f"{MODEL} and {OTHER_MODEL} from Hugging Face",
    download_mb=630,
    recipe=f"{MODEL} {OTHER_MODEL} {SUFFIXES}",
    build=_download,
)


def model_folder(repo: str = MODEL) -> Path:
    """The model's files, as links into the cache. Copy them before changing any."""
    snapshots = MODELS.ensure() / f"models--{repo.replace('/', '--')}" / "snapshots"
    return next(snapshots.iterdir())


def tiny_model(seed: int = 0) -> Path:
    """The folder of a Llama with random weights, made here. Copy its files before changing any."""

    def build(part: Path) -> None:
        (part / "model").mkdir()
        tiny.write_model(part / "model", seed)

    recipe = f"{Path(tiny.__file__).read_text()} {seed}"
    return Part("tiny", "a tiny model with random weights", 0, recipe, build).ensure() / "model"
