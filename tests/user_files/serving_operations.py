"""A kernel for each operation of the serving suites, written from docs/kernels.md alone."""

import torch
from torch.nn import functional

import narrowbench as nb

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def decoded(format, data, scales, global_scales=None):
    """A matrix or a stack of them, in float32."""
    if format in ("int4", "mxfp4", "nvfp4"):
        codes = torch.stack([data & 15, data >> 4], dim=-1).flatten(-2).int()
        data = codes - 8 if format == "int4" else E2M1.to(data.device)[codes]
    if scales is None:
        return data.float()
    scales = 2.0 ** (scales.float() - 127) if format == "mxfp4" else scales.float()
    if global_scales is not None:
        scales = scales * global_scales[..., None, None]
    for axis in (-2, -1):
        scales = scales.repeat_interleave(data.shape[axis] // scales.shape[axis], axis)
    return data.float() * scales


@nb.kernel("w8a8-gemm", "mine/plain")
def w8a8_gemm(a, a_scales, b, b_scales, format):
    return lambda: (decoded(format, a, a_scales) @ decoded(format, b, b_scales).T).bfloat16()


@nb.kernel("w8a16-gemm", "mine/plain")
def w8a16_gemm(a, b, b_scales, format):
    return lambda: (a.float() @ decoded(format, b, b_scales).T).bfloat16()


@nb.kernel("int4-gemm", "mine/plain")
def int4_gemm(a, b, b_scales):
    return lambda: (a.float() @ decoded("int4", b, b_scales).T).bfloat16()


@nb.kernel("grouped-gemm", "mine/plain")
def grouped_gemm(a, a_scales, b, b_scales, starts, counts, format):
    def run():
        spans = map(slice, starts.tolist(), (starts + counts).tolist())
        out = a.new_empty(len(a), b.shape[1], dtype=torch.bfloat16)
        for rows, weight in zip(spans, decoded(format, b, b_scales), strict=True):
            if rows.stop > rows.start:
                out[rows] = decoded(format, a[rows], a_scales[rows]) @ weight.T
        return out

    return run


def activated(activation, gate, up):
    if activation != "gpt-oss":
        return getattr(functional, activation)(gate) * up
    gate = gate.clamp_max(7)
    return (up.clamp(-7, 7) + 1) * gate * torch.sigmoid(1.702 * gate)


def expert_matrix(given, name, expert):
    parts = (given[name + part] for part in ("", "_scales", "_global_scales"))
    return decoded(given["format"], *(None if x is None else x[expert] for x in parts))


def linear(given, name, expert, x):
    bias = given[f"{name}_bias"]
    return x @ expert_matrix(given, name, expert).T + (0 if bias is None else bias[expert])


@nb.kernel("moe", "mine/plain")
def moe(x, topk_ids, topk_weights, activation, **weights):
    def run():
        out = torch.zeros_like(x, dtype=torch.float32)
        for expert in range(len(weights["w2"])):
            tokens, places = (topk_ids == expert).nonzero(as_tuple=True)
            gate, up = linear(weights, "w13", expert, x[tokens].float()).chunk(2, dim=1)
            terms = linear(weights, "w2", expert, activated(activation, gate, up))
            out.index_add_(0, tokens, terms * topk_weights[tokens, places, None])
        return out.bfloat16()

    return run


def cast(values):
    result = nb.quantize(values, "fp8-block")
    return result.data, result.scales.T.contiguous().T


@nb.kernel("silu-quant", "mine/plain")
def silu_quant(x):
    return lambda: cast(activated("silu", *x.float().chunk(2, dim=1)))


@nb.kernel("rms-norm-quant", "mine/plain")
def rms_norm_quant(x, weight, epsilon):
    return lambda: cast(functional.rms_norm(x.float(), weight.shape, weight.float(), epsilon))
