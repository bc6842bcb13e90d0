"""A toy: the energy, or sum of squares, of each window of a signal."""

from narrowbench.harness.records.operations.description import Description

DESCRIPTIONS = [
    Description(
        name="energy",
        title="Sum of squares over windows",
        builder="harness.operations.energy:energy",
        axes=("frames", "batch", "heads", "windows", "window_size"),
        fields={"gain": (1,)},
        rate="flops",
    )
]
