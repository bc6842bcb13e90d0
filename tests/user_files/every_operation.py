"""A kernel for each operation, written from docs/kernels.md alone."""

import torch

import narrowbench as nb
from narrowbench import kernel

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def fp8(data, scales, rows):
    wide = scales.repeat_interleave(rows, 0).repeat_interleave(128, 1)
    return data.float() * wide[: len(data), : data.shape[1]]


def fp4(data, scales):
    values = E2M1.to(data.device)[torch.stack([data & 15, data >> 4], dim=2).flatten(1).int()]
    return values * scales.float().repeat_interleave(16, 1)


def swizzled(scales):
    padding = 0, -scales.shape[1] % 4, 0, -len(scales) % 128
    padded = torch.nn.functional.pad(scales.view(torch.uint8), padding)
    tiles = padded.view(len(padded) // 128, 4, 32, -1, 4)
    return tiles.permute(0, 3, 2, 1, 4).flatten().view(scales.dtype)


@kernel("fp8-gemm", "mine/plain")
def fp8_gemm(a, a_scales, b, b_scales):
    return lambda: (fp8(a, a_scales, 1) @ fp8(b, b_scales, 128).T).bfloat16()


@kernel("fp8-linear", name="mine/plain")
def fp8_linear(a, b, b_scales, unrelated=None):
    return lambda: (a.float() @ fp8(b, b_scales, 128).T).bfloat16()


@nb.kernel(op="nvfp4-gemm", name="mine/plain")
def nvfp4_gemm(a, a_scales, b, b_scales, b_swizzled_scales, alpha, dtype):
    assert torch.equal(
        *(x.flatten().view(torch.uint8) for x in (b_swizzled_scales, swizzled(b_scales)))
    )
    return lambda: (alpha * fp4(a, a_scales) @ fp4(b, b_scales).T).to(dtype)


@kernel("nvfp4-w4a16-gemm", "mine/plain")
def w4a16(a, b, b_scales, alpha, **rest):
    return lambda: (alpha * a.float() @ fp4(b, b_scales).T).to(a.dtype)


@kernel("fp8-quant", "mine/plain")
def fp8_quant(x):
    def run():
        cast = nb.quantize(x, "fp8-block")
        return cast.data, cast.scales.T.contiguous().T

    return run


@kernel("nvfp4-quant", "mine/plain", multiples={"k": 64})
def nvfp4_quant(x, global_scale):
    def run():
        cast = nb.quantize(x, "nvfp4", global_scale=global_scale)
        return cast.data, swizzled(cast.scales)

    return run


@kernel("mx-cast", "mine/plain", values={"block_size": [32]})
def mx_cast(x, format, scaling, dims):
    def run():
        casts = [nb.quantize(x.T if dim else x, format, scaling=scaling) for dim in dims]
        return [(cast.data.contiguous(), cast.scales.view(torch.uint8)) for cast in casts]

    return run


@kernel("nvfp4-rht", "mine/plain")
def nvfp4_rht(x, stochastic):
    # The public API has no transform of its own.
    from narrowbench.harness.formats.hadamard import hadamard_transform

    def part(values):
        cast = nb.quantize(values, "nvfp4", rounding="stochastic" if stochastic else "nearest")
        return cast.data, swizzled(cast.scales), values.abs().max().float()

    return lambda: [part(x), part(hadamard_transform(x.T.contiguous()).bfloat16())]
