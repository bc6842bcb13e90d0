"""The modes of the MX cast benchmark, which keep torchao's names."""

from dataclasses import dataclass


@dataclass(frozen=True)
class CastMode:
    dims: tuple[int, ...]  # 0 for blocks along a row, 1 for blocks down a column.
    # Without a format, each block is divided by its largest magnitude and stays in BF16.
    format: str | None = None
    scaling: str | None = None

    @classmethod
    def parse(cls, name: str) -> "CastMode":
        """Read a name such as "dim0_dim1" or "dim1_mxfp8_rceil"."""
        parts = name.split("_")
        dims = tuple(int(part.removeprefix("dim")) for part in parts if part.startswith("dim"))
        return cls(dims, *parts[len(dims) :])
