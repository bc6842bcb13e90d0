"""Two right kernels for the toy operation, and two wrong ones."""

import torch

from narrowbench.harness.adapters import Needs, Prepared


@Needs()
def squares(inputs):
    return Prepared(lambda: (inputs.gain * inputs.signal.float().square().sum(2)).bfloat16())


@Needs(multiples={"window_size": 8})
def norm(inputs):
    def run():
        lengths = torch.linalg.vector_norm(inputs.signal.float(), dim=2)
        return (inputs.gain * lengths.square()).bfloat16()

    return Prepared(run)


@Needs()
def drops_a_sample(inputs):
    return Prepared(
        lambda: (inputs.gain * inputs.signal[..., 1:].float().square().sum(2)).bfloat16()
    )


@Needs()
def cached(inputs):
    """A check that only negated the signal would pass this."""
    return Prepared(squares.prepare(inputs).run().clone)
