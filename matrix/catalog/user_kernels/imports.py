"""Which of a folder's Python files its kernels import."""

import ast
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import PurePosixPath


def imported_by(
    roots: Iterable[str], files: Collection[str], read: Callable[[str], bytes], folder: str
) -> set[str]:
    """Give the roots, and every one of `files` that they import, directly or not.

    Files go by their paths within the folder, and `folder` is its own name as a package.
    """
    found, waiting = set(roots), list(roots)
    while waiting:
        name = waiting.pop()
        for module in (PurePosixPath(name).parent.parts, *_modules(name, read(name), folder)):
            # Importing a module first imports each package above it.
            for stem in (PurePosixPath(*module[:depth]) for depth in range(len(module) + 1)):
                new = {f"{stem}.py", str(stem / "__init__.py")}.intersection(files) - found
                found |= new
                waiting += new
    return found


def _modules(name: str, source: bytes, folder: str) -> Iterator[tuple[str, ...]]:
    try:
        nodes = ast.walk(ast.parse(source))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return  # Its own cell will say so.
    package = PurePosixPath(name).parent.parts
    for node in nodes:
        for dotted in _named_in(node):
            parts = tuple(filter(None, dotted.split(".")))
            if level := len(dotted) - len(dotted.lstrip(".")):
                yield (*package[: max(0, len(package) - level + 1)], *parts)
            else:
                yield from [parts, parts[1:]] if parts[:1] == (folder,) else [parts]


def _named_in(node: ast.AST) -> list[str]:
    match node:
        case ast.Import(names):
            return [alias.name for alias in names]
        case ast.ImportFrom(module, names, level):
            base = "." * level + (f"{module}." if module else "")
            return [base + alias.name for alias in names]
        case ast.Call(function, [ast.Constant(str(dotted)), *_]):
            return [dotted] if ast.unparse(function).endswith("import_module") else []
    return []
