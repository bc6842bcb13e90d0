"""Humming without a GPU. It asks the driver while it repacks weights, so the check ends there."""

import importlib
from importlib.util import find_spec
from typing import Any, NoReturn

from narrowbench.harness.fake_gpu.launches import NoOutputError


def set_up() -> None:
    def no_device(device: Any) -> NoReturn:
        raise NoOutputError("the layer, up to Humming's repacking")

    if find_spec("humming") and find_spec("humming.device"):
        type(importlib.import_module("humming.device").current_device)._get_value = no_device
