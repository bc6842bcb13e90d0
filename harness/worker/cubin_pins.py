"""Read which cubins FlashInfer's wheel pins, from its source. Importing it would take seconds."""

import ast
import re
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

# The kernels of experts and of dense layers. The other sets are for attention, or not used.
_SETS = ("TRTLLM_GEN_BMM", "TRTLLM_GEN_GEMM")


def read_pins() -> Iterator[dict[str, str]]:
    """Give each set's server, its folder there, and the SHA-256 of its list of checksums."""
    spec = find_spec("flashinfer")
    if spec is None or spec.origin is None:
        return
    package = Path(spec.origin).parent
    loader = (package / "jit/cubin_loader.py").read_text()
    server = re.search(r'"FLASHINFER_CUBINS_REPOSITORY",\s*"([^"]+)"', loader)
    tree = ast.parse((package / "artifacts.py").read_text())
    folders, digests = (_constants(tree, name) for name in ("ArtifactPath", "CheckSumHash"))
    if server is None:
        raise ValueError("this FlashInfer names no server for its cubins")
    for name in _SETS:
        yield {"server": server[1], "folder": folders[name], "sha256": digests[name]}


def _constants(tree: ast.Module, class_name: str) -> dict[str, str]:
    classes = (x for x in tree.body if isinstance(x, ast.ClassDef) and x.name == class_name)
    return {
        ast.unparse(item.target): str(item.value.value)
        for found in classes
        for item in found.body
        if isinstance(item, ast.AnnAssign) and isinstance(item.value, ast.Constant)
    }
