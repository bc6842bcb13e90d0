"""Runs in a vendor's image: use its compiler, with no GPU driver."""

import os
import subprocess
from pathlib import Path

from narrowbench.harness.adapters.common.device_code import targets_of
from narrowbench.harness.worker import toolchain

HOPPER_SOURCE = """
#include <cuda/std/cstdint>
#include <cuda_fp8.h>
__global__ void narrow(const float* in, __nv_fp8_e4m3* out) {
  asm volatile("wgmma.fence.sync.aligned;");
  out[threadIdx.x] = __nv_fp8_e4m3(in[threadIdx.x]);
}
"""

toolchain.configure(Path.home())
libraries = Path(os.environ["CUDA_HOME"], "lib64")
Path("narrow.cu").write_text(HOPPER_SOURCE)
target = ["-gencode", "arch=compute_90a,code=sm_90a", "-Xcompiler", "-fPIC", "-c"]
subprocess.run(["nvcc", *target, "narrow.cu"], check=True)
link = [f"-L{libraries}", "-lcudart", "-lnvrtc"]
subprocess.run(["g++", "-shared", "narrow.o", *link, "-o", "narrow.so"], check=True)
subprocess.run(["ninja", "--version"], check=True)
assert [str(target) for target in targets_of(Path("narrow.so"))] == ["sm_90a"]
print(f"compiled wgmma for sm_90a with nvcc {toolchain.nvcc_version()}")
