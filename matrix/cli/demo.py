"""Bare `nox`: the torch environment's quick cases, on whatever this machine has."""

from narrowbench.matrix import cli
from narrowbench.matrix.base import terminal
from narrowbench.matrix.base.errors import NoGpuError
from narrowbench.matrix.execution.gpus import choose_gpu

_WHAT_A_GPU_ADDS = """\
This was a CPU run: it shows the path from lock to report, and its times say nothing about GPUs.
A GPU adds the real kernels (cuBLAS, DeepGEMM, Triton, CUTLASS, FlashInfer, Marlin) on full-size
shapes, device-side timing with a cold cache, and clocks: nox -s bench-sglang bench-vllm"""


def demo(options: list[str]) -> int:
    arguments = ["run", "torch", "--quick", *options]
    if any(option.startswith("--device") for option in options):
        return cli.main(arguments)
    try:
        gpu = choose_gpu()
    except NoGpuError as error:
        terminal.say(f"Running the demo on the CPU: {error}.")
        status = cli.main([*arguments, "--device", "cpu"])
        if status == 0:
            terminal.say(_WHAT_A_GPU_ADDS)
        return status
    terminal.say(f"Running the demo on the GPU: {gpu.name}.")
    return cli.main(arguments)
