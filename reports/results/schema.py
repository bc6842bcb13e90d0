"""The stored format, derived from the record types. Run as a module, it prints the schema."""

import json
from typing import Annotated

from pydantic import Field, TypeAdapter

from narrowbench.harness.records.results import FORMAT_VERSION, Record

RECORD: TypeAdapter[Record] = TypeAdapter(Annotated[Record, Field(discriminator="kind")])


def schema_text() -> str:
    schema = RECORD.json_schema()
    for name in ("Run", "Process", "Measurement"):
        schema["$defs"][name]["required"][:0] = ["format", "kind"]
        schema["$defs"][name]["properties"]["format"] = {"const": FORMAT_VERSION}
    header = {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": f"One line of a narrowbench results file, format {FORMAT_VERSION}",
    }
    return json.dumps(header | schema, indent=1) + "\n"


if __name__ == "__main__":
    print(schema_text(), end="")
