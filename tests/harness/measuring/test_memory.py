import gc
import weakref

import torch

from narrowbench.harness.measuring.memory import DeviceMemory


class Layer:
    def __init__(self):
        self.itself = self


def test_dead_layers_are_collected_once_they_hold_gigabytes(monkeypatch):
    layers = weakref.WeakSet()
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda: len(layers) * (2 << 30))
    memory, counts = DeviceMemory(torch.device("cuda")), []
    gc.disable()
    try:
        for _ in range(4):
            layers.add(Layer())
            memory.collect()
            counts.append(len(layers))
    finally:
        gc.enable()
    assert counts == [1, 0, 1, 0]
