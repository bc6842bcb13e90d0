"""`--kernel`: find a user's kernels in the text of their files. Only a worker ever runs them."""

import ast
import codecs
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from narrowbench.harness.records.job import USER_PACKAGE
from narrowbench.harness.records.operations import descriptions
from narrowbench.matrix.base import terminal
from narrowbench.matrix.base.errors import UsageError
from narrowbench.matrix.base.user_files import read_bytes
from narrowbench.matrix.catalog.environments.vendors import Environment, Implementation, Matrix
from narrowbench.matrix.catalog.suites import load_suites
from narrowbench.matrix.catalog.user_kernels.folders import read_folder

_NAME = re.compile(r"[a-z0-9][\w.-]{0,39}/[a-z0-9][\w.-]{0,39}", re.ASCII | re.IGNORECASE)

# By the name under which each is staged and stored: NAME.py, or FOLDER/PATH.
Files = dict[str, bytes]


@dataclass(frozen=True)
class UserKernel:
    op: str
    impl: str
    env: str | None
    address: str


def read_kernel_files(paths: list[Path]) -> Files:
    """Read the files that `--kernel` names, by their stored names.

    Each path is a Python file or a folder. One that repeats another's content adds nothing.
    """
    files: Files = {}
    seen: list[Files] = []
    for path in (path.expanduser() for path in paths):
        # By what follows the stem in each stored name.
        own = _read_folder(path) if path.is_dir() else {".py": _as_source(read_bytes(path))}
        if own in seen:
            continue
        seen.append(own)
        if not [
            kernel
            for ending, data in own.items()
            for kernel in _kernels_of(f"_{ending}", data, f"{path}{ending * path.is_dir()}")
        ]:
            raise UsageError(f"{path} has no top-level function marked with @narrowbench.kernel")
        name = path.resolve().name if path.is_dir() else path.stem
        stem = re.sub(r"\W+", "_", name, flags=re.ASCII).strip("_")[:60] or "kernel"
        while stem in (taken.removesuffix(".py") for taken in kernel_sources(files)):
            stem += f"_{len(seen)}"
        files |= {stem + ending: data for ending, data in own.items()}
    return files


def kernel_sources(names: Iterable[str]) -> list[str]:
    """Find, among a run's stored files, the files and folders that `--kernel` was given."""
    own = (name for name in names if "/" in name or name.endswith(".py"))
    return list(dict.fromkeys(name.partition("/")[0] for name in own))


def source_of(address: str, names: Iterable[str]) -> str:
    """Give the one of `kernel_sources` that holds a kernel."""
    stem = address.partition(":")[0].split(".")[1]
    return f"{stem}.py" if f"{stem}.py" in names else stem


def find_kernels(files: Files) -> list[UserKernel]:
    kernels = [kernel for name, data in files.items() for kernel in _kernels_of(name, data, name)]
    homes: dict[str, str] = {}
    for kernel in kernels:
        # Kernels of one name share a process, where only one folder's helpers can be imported.
        home = source_of(kernel.address, files)
        first = homes.setdefault(kernel.impl, home)
        if first != home and not (first in files and home in files):
            raise UsageError(f"{first} and {home} both have a kernel named {kernel.impl}")
    return kernels


def with_kernels(matrix: Matrix, kernels: list[UserKernel]) -> Matrix:
    built_in = {name for table in matrix.implementations.values() for name in table}
    tables = {op: dict(table) for op, table in matrix.implementations.items()}
    for kernel in kernels:
        if kernel.impl in built_in:
            raise UsageError(f"{kernel.impl} is built in; give your kernel another name")
        if kernel.impl in tables[kernel.op]:
            raise UsageError(f"two kernels for {kernel.op} are named {kernel.impl}")
        tables[kernel.op][kernel.impl] = Implementation(adapter=kernel.address)
    return matrix.model_copy(update={"implementations": tables})


def hosting(envs: list[Environment], kernels: list[UserKernel]) -> list[Environment]:
    """Add the user's kernels to the environments that run them.

    A kernel runs in each pin of the vendor that it names, or else in torch, or the first.
    """
    added: dict[str, dict[str, None]] = {env.name: {} for env in envs}
    wishes: dict[str, str | None] = {}
    for kernel in kernels:
        if wishes.setdefault(kernel.impl, kernel.env) != kernel.env:
            raise UsageError(f"the kernels named {kernel.impl} must have the same env")
        if kernel.env is None:
            hosts = [next((env for env in envs if env.vendor == "torch"), envs[0])]
        elif not (hosts := [env for env in envs if kernel.env in (env.vendor, env.name)]):
            raise UsageError(f"{kernel.impl} needs the environment {kernel.env}; add it to the run")
        for env in hosts:
            added[env.name][kernel.impl] = None
    return [replace(env, implementations=[*env.implementations, *added[env.name]]) for env in envs]


def _read_folder(folder: Path) -> Files:
    def has_kernels(name: str, data: bytes) -> bool:
        return bool(_kernels_of(f"_/{name}", _as_source(data), f"{folder}/{name}"))

    files = read_folder(folder, has_kernels)
    if files:
        terminal.say(f"Stored with the results, from {folder}: {', '.join(files)}.")
    return {f"/{name}": _as_source(x) if name.endswith(".py") else x for name, x in files.items()}


def _as_source(data: bytes) -> bytes:
    """Convert UTF-16 to UTF-8. Python reads no UTF-16, which some editors on Windows write."""
    if not data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data
    return data.decode("utf-16", errors="replace").replace("\r\n", "\n").encode()


def _kernels_of(name: str, data: bytes, file: str) -> list[UserKernel]:
    # A folder may hold other people's scripts, which need not even parse.
    if not name.endswith(".py") or ("/" in name and b"narrowbench" not in data):
        return []
    path = name.removesuffix(".py").removesuffix("/__init__")
    kernels = list(_kernels_in(data, path.replace("/", "."), file))
    if kernels and re.search("[.:]", path):
        raise UsageError(f"{file} cannot be imported; take the dots and colons out of its path")
    return kernels


def _kernels_in(data: bytes, module: str, file: object) -> Iterator[UserKernel]:
    try:
        tree = ast.parse(data)
    except SyntaxError as error:
        raise UsageError(f"{file}, line {error.lineno or 1}: {error.msg}") from error
    except (ValueError, RecursionError, MemoryError) as error:
        raise UsageError(f"{file} is not Python source: {error}") from error
    marks, seen = _names_of_the_mark(tree), set()
    for function in (node for node in tree.body if isinstance(node, ast.FunctionDef)):
        place = f"{file}, line {function.lineno}"
        if function.name in seen:
            raise UsageError(f"{place}: this hides the earlier kernel {function.name}; rename one")
        calls = [node for node in function.decorator_list if isinstance(node, ast.Call)]
        calls = [call for call in calls if ast.unparse(call.func) in marks]
        if len(calls) > 1:
            raise UsageError(f"{place}: a function can be only one kernel")
        if calls:
            seen.add(function.name)
            yield _declared(calls[0], f"{USER_PACKAGE}.{module}:{function.name}", place)


def _names_of_the_mark(tree: ast.Module) -> set[str]:
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names |= {f"{a.asname or a.name}.kernel" for a in node.names if a.name == "narrowbench"}
        elif isinstance(node, ast.ImportFrom) and node.module == "narrowbench":
            names |= {a.asname or a.name for a in node.names if a.name == "kernel"}
    return names


def _declared(call: ast.Call, address: str, place: str) -> UserKernel:
    given: dict[str | None, ast.expr] = dict(zip(("op", "name"), call.args, strict=False))
    given |= {keyword.arg: keyword.value for keyword in call.keywords}
    if isinstance(node := given.get("env"), ast.Constant) and node.value is None:
        del given["env"]

    def literal(name: str) -> str:
        node = given.get(name)
        if not (isinstance(node, ast.Constant) and isinstance(node.value, str)):
            raise UsageError(f"{place}: narrowbench.kernel needs {name} as a string literal")
        return node.value

    op, name = literal("op"), literal("name")
    ops = [op for s in load_suites().values() for op in s.ops if descriptions()[op].arguments]
    if op in descriptions() and not descriptions()[op].arguments:
        raise UsageError(f"{place}: {op} takes no user's kernel; its description has no arguments")
    if op not in ops:
        raise UsageError(f"{place}: unknown operation {op!r}; choose from {', '.join(ops)}")
    if not _NAME.fullmatch(name):
        raise UsageError(f"{place}: name the kernel as library/kernel, such as mine/fused")
    return UserKernel(op, name, literal("env") if "env" in given else None, address)
