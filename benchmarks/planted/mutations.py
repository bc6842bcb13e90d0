"""Every way in which a few fixed rules can change one place in a kernel's source."""

import ast
import copy
from collections.abc import Iterator
from dataclasses import dataclass

_OPERATORS: dict[type[ast.operator], tuple[str, type[ast.operator]]] = {
    ast.Add: ("index", ast.Sub),
    ast.Sub: ("index", ast.Add),
    ast.FloorDiv: ("index", ast.Mod),
    ast.Mod: ("index", ast.FloorDiv),
    ast.Mult: ("scale", ast.Div),
    ast.Div: ("scale", ast.Mult),
}
_BOUNDS: dict[type[ast.cmpop], type[ast.cmpop]] = {ast.Lt: ast.LtE, ast.Gt: ast.GtE}
_NAMES = {
    "round": [("rounding", "floor"), ("rounding", "ceil")],
    "amax": [("scale", "amin"), ("scale", "mean")],
    "maximum": [("bound", "minimum")],
    "float32": [("dtype", "bfloat16"), ("dtype", "float16")],
}
_DROPPED_CALLS = {"clamp": "bound", "clamp_min": "bound", "clamp_max": "bound", "abs": "scale"}


@dataclass(frozen=True)
class Mutant:
    kind: str
    change: str  # The line, and the expression before and after.
    source: str


def mutants(source: str) -> list[Mutant]:
    tree, found = ast.parse(source), {}
    functions = [node for node in tree.body if isinstance(node, ast.FunctionDef)]
    nodes = [node for function in functions for line in function.body for node in ast.walk(line)]
    for node in nodes:
        for kind, replacement in _replacements(node):
            # Seeding the memo makes the copy take the replacement for the node.
            text = ast.unparse(copy.deepcopy(tree, {id(node): replacement}))
            change = f"{ast.unparse(node)} -> {ast.unparse(replacement)}"
            found[text] = Mutant(kind, f"line {getattr(node, 'lineno', 0)}: {change}", text)
    return list(found.values())


def _replacements(node: ast.AST) -> Iterator[tuple[str, ast.AST]]:
    match node:
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            kind, other = _OPERATORS[type(op)]
            yield kind, ast.BinOp(left, other(), right)
            yield kind, left
        case ast.BinOp(left, ast.BitAnd(), right):
            yield from (("bound", side) for side in (left, right))
        case ast.Compare(left, [op], [right]) if type(op) in _BOUNDS:
            yield "bound", ast.Compare(left, [_BOUNDS[type(op)]()], [right])
            yield "bound", ast.Compare(left, [op], [ast.BinOp(right, ast.Sub(), ast.Constant(1))])
        case ast.Constant("rtne"):
            yield "rounding", ast.Constant("rtz")
        case ast.Constant(float(value)) if value:
            yield from (("scale", ast.Constant(value * factor)) for factor in (2, 15 / 16))
        case ast.Constant(int(value)) if not isinstance(value, bool):
            yield from (("index", ast.Constant(value + step)) for step in (1, -1))
        case ast.Attribute(value, name) if name in _NAMES:
            yield from ((kind, ast.Attribute(value, other)) for kind, other in _NAMES[name])
        case ast.Call(ast.Attribute(ast.Name("tl"), "abs"), [value]):
            yield "scale", value
        case ast.Call(ast.Attribute(value, name)) if name in _DROPPED_CALLS:
            yield _DROPPED_CALLS[name], value
