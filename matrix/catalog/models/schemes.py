"""Name the format that each tool's fields describe."""

from dataclasses import dataclass

from narrowbench.matrix.catalog.models.config import Config

WHOLE_ROW = -1


@dataclass(frozen=True)
class QuantScheme:
    """A format that no suite has keeps a name of its own, such as mxfp8."""

    format: str
    group_size: int | None = None  # Of INT4.
    weight_only: bool = False  # Whether NVFP4 leaves the activations in 16 bits.
    int4_scheme: str | None = None  # A value of the field `scheme`. None is the default.
    is_reordered: bool = False  # Whether GPTQ's groups are not neighbours in a row.
    dynamic_scales: bool = False  # Of `fp8-tensor`: whether the activations have no stored scale.


BF16 = QuantScheme("bf16")
_MODELOPT = {
    "FP8": QuantScheme("fp8-tensor"),
    "FP8_PER_CHANNEL_PER_TOKEN": QuantScheme("fp8-channel"),
    "FP8_PB": QuantScheme("fp8-block"),
    "FP8_PB_WO": QuantScheme("fp8-block"),
    "FP8_BLOCK_SCALES": QuantScheme("fp8-block"),
    "NVFP4": QuantScheme("nvfp4"),
    "NVFP4_AWQ": QuantScheme("nvfp4"),
    "W4A16_NVFP4": QuantScheme("nvfp4", weight_only=True),
    "W8A8_SQ_PER_CHANNEL": QuantScheme("int8-channel"),
}


def of_modelopt(fields: Config) -> QuantScheme:
    algorithm = str(fields.get("quant_algo")).upper()
    if algorithm in ("W4A16_AWQ", "INT4_AWQ"):
        return QuantScheme("int4", fields.size("group_size", 128))
    return _MODELOPT.get(algorithm, QuantScheme(algorithm.lower()[:40]))


def of_fp8(fields: Config) -> QuantScheme:
    block = fields.listed("weight_block_size")
    if block:
        return _fp8_blocks(block)
    return QuantScheme("fp8-tensor", dynamic_scales=fields.get("activation_scheme") != "static")


def of_integers(fields: Config, packing: str, *, zero_points: bool) -> QuantScheme:
    """Name what GPTQ, AWQ or AutoRound has made."""
    bits = fields.count("w_bit") or fields.size("bits", 4)
    if bits >= 16:
        return BF16
    if bits != 4:
        return QuantScheme(f"int{bits}-w{bits}a16")
    key = "q_group_size" if fields.get("q_group_size") else "group_size"
    group = WHOLE_ROW if fields.get(key) == WHOLE_ROW else fields.size(key, 128)
    if zero_points != (packing == "awq"):  # Neither tool's kernels take the other's kind.
        return QuantScheme(f"int4-{packing}-{'asymmetric' if zero_points else 'symmetric'}")
    is_reordered = bool(fields.get("desc_act")) and group != WHOLE_ROW
    return QuantScheme("int4", group, int4_scheme=packing, is_reordered=is_reordered)


def of_auto_round(fields: Config) -> QuantScheme:
    kind, bits = str(fields.get("data_type") or "int"), fields.size("bits", 4)
    input_bits, packing = fields.size("act_bits", 16), str(fields.get("packing_format"))
    if bits >= 16 or (kind == "int" and input_bits == 16):
        packing = "awq" if "awq" in packing else "gptq"
        return of_integers(fields, packing, zero_points=fields.get("sym") is False)
    if kind.startswith("mx_fp"):
        return QuantScheme(f"mxfp{bits}")
    if kind in ("fp", "fp8") and bits == 8 and isinstance(fields.get("group_size"), list):
        return _fp8_blocks(fields.get("group_size"))
    return QuantScheme(f"{kind[:20]}-w{bits}a{input_bits}")


def of_group(group: Config) -> QuantScheme:
    """Name the format of one of compressed-tensors' `config_groups`."""
    weights, inputs = group.table("weights"), group.table("input_activations")
    if not weights.given:
        return BF16
    bits = weights.size("num_bits", 8)
    input_bits = inputs.size("num_bits", 8 if inputs.given else 16)
    is_float, size = weights.get("type") == "float", weights.get("group_size")
    strategy = weights.get("strategy") or {None: "tensor", WHOLE_ROW: "channel"}.get(
        size if isinstance(size, int) else None, "group"
    )
    match is_float, bits, input_bits, strategy:
        case True, 4, 4 | 16, _ if size == 16:
            return QuantScheme("nvfp4", weight_only=input_bits == 16)
        case True, 4 | 8, _, _ if size == 32:
            return QuantScheme(f"mxfp{bits}")
        case True, 8, 8, "block":
            return _fp8_blocks(weights.get("block_structure"))
        case True, 8, 8, "channel":
            return QuantScheme("fp8-channel")
        case True, 8, 8, "tensor":
            return QuantScheme("fp8-tensor", dynamic_scales=bool(inputs.get("dynamic")))
        case False, 8, 8, "channel" | "tensor":
            return QuantScheme(f"int8-{strategy}")
        case False, 4, 16, "channel" | "group":
            size = WHOLE_ROW if strategy == "channel" else weights.size("group_size")
            scheme = "asymmetric" if weights.get("symmetric") is False else None
            is_reordered = weights.get("actorder") in (True, "group", "dynamic")
            return QuantScheme("int4", size, int4_scheme=scheme, is_reordered=is_reordered)
    return QuantScheme(f"{'fp' if is_float else 'int'}{bits}-w{bits}a{input_bits}")


def _fp8_blocks(block: object) -> QuantScheme:
    text = "x".join(map(str, block)) if isinstance(block, list) else str(block)
    return QuantScheme("fp8-block" if text == "128x128" else f"fp8-{text[:20]}")
