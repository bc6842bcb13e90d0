"""torchao from 0.15 on."""

from narrowbench.harness.adapters import BLACKWELL, release_of, require_gpu, version_of
from narrowbench.harness.records.cells import UnsupportedError


def mx_triton_options(scaling: str) -> dict[str, str]:
    """Give the scaling option of the Triton MX casts, or refuse what this release cannot do.

    0.16 gave the Triton casts a choice of scaling, and closed them to Hopper.
    """
    if release_of("torchao") >= (0, 16):
        require_gpu(BLACKWELL, version_of("torchao"))
        return {"scaling_mode": scaling}
    if scaling != "floor":
        raise UnsupportedError(f"in {version_of('torchao')} this kernel has only FLOOR scaling")
    return {}


def require_nvfp4_triton() -> None:
    if release_of("torchao") >= (0, 17):
        raise UnsupportedError(f"{version_of('torchao')} leaves this kernel to the MSLK package")


def require_hadamard() -> None:
    if release_of("torchao") < (0, 18):
        raise UnsupportedError(f"{version_of('torchao')} does not have this kernel")
