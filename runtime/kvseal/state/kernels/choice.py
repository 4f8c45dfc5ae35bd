"""Gives a rank Triton's kernels if they pass their proof on its device, and torch's if not."""

import importlib
import logging
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torch import Tensor

from kvseal.state.device import Device
from kvseal.state.kernels import proof
from kvseal.state.kernels.torch_blocks import Copier, Zeroer
from kvseal.state.kernels.torch_checks import Checks
from kvseal.state.owners import Owners

log = logging.getLogger(__name__)

Form = TypeVar("Form")


def zeroer(views: Sequence[Tensor], device: Device) -> Zeroer:
    return _choose("zeroing", proven_zeroer, Zeroer, views, device)


def copier(views: Sequence[Tensor], device: Device) -> Copier:
    return _choose("copying", proven_copier, Copier, views, device)


def checks(by_pool: Sequence[Owners], device: Device) -> Checks:
    return _choose("checking tables", proven_checks, Checks, by_pool, device)


def proven_zeroer(views: Sequence[Tensor], device: Device) -> Zeroer:
    made: Zeroer = _module("triton_blocks").Zeroer(views, device)
    proof.prove_zeroer(made)
    return made


def proven_copier(views: Sequence[Tensor], device: Device) -> Copier:
    made: Copier = _module("triton_blocks").Copier(views, device)
    proof.prove_copier(made)
    return made


def proven_checks(by_pool: Sequence[Owners], device: Device) -> Checks:
    make: proof.MakeChecks = _module("triton_checks").Checks
    proof.prove_checks(make, device)
    return make(by_pool, device)


def _module(name: str) -> Any:
    """Imported late, since an engine for a CPU has no Triton."""
    return importlib.import_module(f"{__package__}.{name}")


def _choose(
    job: str, proven: Callable[..., Form], plain: Callable[..., Form], of: Any, device: Device
) -> Form:
    if device.runs_triton and of:
        try:
            return proven(of, device)
        except Exception as error:
            # This raises, and so stops the start, if the kernel has left the device unusable.
            device.synchronize()
            log.warning(
                "uses torch for %s, which is slower, as its own kernel failed (%s: %s); "
                "`kvseal doctor` says more",
                *(job, type(error).__name__, error),
            )
    return plain(of, device)
