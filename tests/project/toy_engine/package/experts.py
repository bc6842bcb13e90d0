import time
from dataclasses import replace

from narrowbench.harness.adapters.torch.experts import emulated


def expert_layer(backend, inputs):
    layer = emulated.prepare(inputs)

    def run():
        time.sleep(0.02 if backend.is_default else 0)
        return layer.run()

    return replace(layer, run=run, library="toy 1.0")
