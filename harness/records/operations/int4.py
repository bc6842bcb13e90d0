"""The ways in which checkpoints store INT4, as fields of a case."""

GROUP_SIZE = 128
# The first two are compressed-tensors' layout, without and with a zero point for each group.
SYMMETRIC = "symmetric"
SCHEMES = (SYMMETRIC, "asymmetric", "gptq", "awq")
WITH_ZERO_POINTS = ("asymmetric", "awq")

FIELDS: dict[str, tuple[int | str, ...]] = {
    "group_size": (GROUP_SIZE,),
    "scheme": SCHEMES,
    "dtype": ("bf16", "fp16"),
}
