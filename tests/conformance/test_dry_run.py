"""What a dry run makes of an engine's modules that do not import."""

import pytest

from kvseal.core.errors import ConfigError
from kvseal.engines.launch.dry_run import verify_hooks
from kvseal.engines.patches import PatchTable


def table(module):
    return PatchTable("an engine", {f"{module}:Worker": {"step(self)": "checks each step"}})


def test_a_module_that_needs_a_gpu_is_no_moved_hook_but_one_that_is_gone_is(tmp_path, monkeypatch):
    (tmp_path / "gpu_worker.py").write_text("import kernels_for_a_gpu")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ConfigError, match=r"renamed_worker\.Worker\.step"):
        verify_hooks(table("gpu_worker"), table("renamed_worker"))
