"""torchao without a GPU. Its compiled casts also run on a CPU, so their values are checked."""

import importlib

import torch

from narrowbench.harness.adapters.common import layouts
from narrowbench.harness.adapters.common.contract import ragged_nvfp4, require_equal
from narrowbench.harness.adapters.torchao import releases as release
from narrowbench.harness.fake_gpu.launches import Launches
from narrowbench.harness.formats import hadamard


def set_up(launches: Launches) -> None:
    importlib.import_module("torchao.prototype.mx_formats.kernels")


def _swizzle() -> str:
    from torchao.prototype.mx_formats.utils import to_blocked

    x = ragged_nvfp4()
    return require_equal(layouts.swizzled_scales(x).flatten(), to_blocked(x.scales), "swizzle")


def _transform() -> str:
    release.require_hadamard()
    from torchao.prototype.moe_training.nvfp4_training.hadamard_utils import get_rht_matrix

    theirs = get_rht_matrix(tuple(hadamard.SIGNS), "cpu", torch.float32, hadamard.SIZE)
    ours = hadamard.hadamard_transform(torch.eye(hadamard.SIZE))
    return require_equal(ours, theirs, "Hadamard matrix")


COMPARISONS = [_swizzle, _transform]
