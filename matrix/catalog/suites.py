"""The suites: which operations run together, and on which shapes."""

from typing import Self

from pydantic import model_validator

from narrowbench.harness.records.cases import shape_form, shape_text
from narrowbench.harness.records.operations import descriptions
from narrowbench.harness.records.operations.description import Description
from narrowbench.matrix.base import paths
from narrowbench.matrix.catalog.inputs.shape_text import WrittenShape, fits
from narrowbench.matrix.catalog.toml_files import OperationName, TomlTable, load_table


class YardstickSpec(TomlTable):
    """Other work on a suite's shapes, shown for scale. It takes only these fields."""

    op: OperationName
    impl: str
    fields: list[str]
    # Whether each environment measures its own. `impl` is then a glob.
    in_each: bool = False


class Preset(TomlTable):
    """Built-in shapes that go with their own values of some fields, as a model's layers do."""

    shapes: list[WrittenShape]
    fields: dict[str, list[int | str]]
    m: list[int]  # Each shape runs at each of these.
    impls: str | None = None  # A glob, where only one engine has such a layer.


class ContractCase(TomlTable):
    shape: WrittenShape
    fields: dict[str, list[int | str]]


class Alias(TomlTable):
    """A name for one value of a field, on one implementation."""

    value: str
    impl: str


class Suite(TomlTable):
    description: str
    op: OperationName
    also: list[OperationName] = []  # Further operations on the same shapes.
    yardsticks: list[YardstickSpec] = []
    shapes: list[WrittenShape] = []  # Without any, those of the default model.
    presets: list[Preset] = []  # Beside `shapes`.
    m: list[int] = []  # Empty where a model's layers do not give the shapes.
    # The checkpoints that it is for, unless the values of its field `format` say that.
    formats: list[str] = []
    # Its operations for a checkpoint that leaves activations in 16 bits, if not all of them.
    weight_only: list[OperationName] | None = None
    # Of attention: a model's layers run at each of these values of its first three axes.
    steps: list[tuple[int, int, int]] = []
    models: list[str] = []  # Whose layers are its built-in shapes.
    on_request: bool = False  # Whether it runs only if --suite names it.
    quick_shapes: list[WrittenShape]
    cpu_shapes: list[WrittenShape]
    # For the contract check, where all combinations of the fields would be too many.
    contract_cases: list[ContractCase] = []
    defaults: dict[str, list[int | str]] = {}  # Where it runs more than a field's first value.
    aliases: dict[str, dict[str, Alias]] = {}

    @property
    def operation(self) -> Description:
        return descriptions()[self.op]

    @property
    def ops(self) -> list[str]:
        return [self.op, *self.also]

    @property
    def fields(self) -> dict[str, list[int | str]]:
        return {name: list(values) for name, values in self.operation.choices.items()}

    @property
    def weight_formats(self) -> list[str]:
        return self.formats or list(map(str, self.fields.get("format", ())))

    @model_validator(mode="after")
    def _check_against_the_operation(self) -> Self:
        presets = [shape for preset in self.presets for shape in preset.shapes]
        for shape in (*self.shapes, *presets, *self.quick_shapes, *self.cpu_shapes):
            if not fits(shape, self.operation):
                form = shape_form(self.operation.axes)
                raise ValueError(f"{self.op} takes {form}, not {shape_text(shape)}")
        named = {name for preset in self.presets for name in preset.fields}
        if unknown := {*self.defaults, *self.aliases, *named} - self.fields.keys():
            raise ValueError(f"{self.op} has no field {min(unknown)!r}")
        return self


def load_suites() -> dict[str, Suite]:
    files = sorted((paths.MATRIX / "suites").glob("*.toml"))
    return {path.stem: load_table(Suite, path) for path in files}
