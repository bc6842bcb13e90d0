"""The architectures that can be read: what transformers makes of each, and reviewed additions."""

import functools
import json
import re
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_HEAD = re.compile(r"(Text)?(Config|Model|LMHeadModel|For(CausalLM|\w+(Generation|ation|ing)))$")


@dataclass(frozen=True)
class Naming:
    """What one kind of checkpoint calls the modules of a block."""

    root: str  # What comes before the block's number.
    modules: frozenset[str]  # Expert 0 stands for every expert.


@dataclass(frozen=True)
class Architecture:
    model_type: str
    classes: frozenset[str]  # As `class_stem` gives them.
    fields: frozenset[str]  # Those that its code reads, of the ones that may size a weight.
    defaults: dict[str, Any]
    synonyms: dict[str, str]  # Fields that set another.
    namings: tuple[Naming, ...]


def class_stem(name: str) -> str:
    """Drop what a class adds to its decoder: LlamaForCausalLM gives llama."""
    return _HEAD.sub("", name).lower()


def of_type(model_type: str) -> Architecture | None:
    generated, reviewed = tables()
    own = generated["decoders"].get(model_type, model_type)
    like = reviewed["same_layers"].get(own, own)
    if not (entry := generated["types"].get(like)):
        return None
    words = {key: entry.get(key, "").split() for key in ("classes", "fields", "modules")}
    defaults = dict(entry["defaults"])
    for traits in (x for x in reviewed["traits"] if {own, like} & set(x["types"])):
        words = {key: found + traits.get(key, []) for key, found in words.items()}
        defaults |= traits
    namings = [Naming(root, frozenset(names.split())) for root, names in entry["namings"]]
    return Architecture(
        own,
        frozenset(words["classes"]),
        frozenset(words["fields"]),
        defaults,
        entry["synonyms"],
        (*namings, Naming(namings[0].root, frozenset(words["modules"]))),
    )


def is_in_transformers(model_type: str) -> bool:
    return any(model_type in tables()[0][table] for table in ("types", "decoders"))


def type_of_class(name: str) -> str | None:
    """Give the model type that a class is named after."""
    types = tables()[0]["types"].items()
    return next((kind for kind, x in types if x["classes"].split()[0] == class_stem(name)), None)


@functools.cache
def module_words() -> frozenset[str]:
    """Give every word in the names of any architecture's modules."""
    namings = (naming for entry in tables()[0]["types"].values() for naming in entry["namings"])
    return frozenset(re.findall(r"\w+", " ".join(text for pair in namings for text in pair)))


@functools.cache
def tables() -> tuple[dict[str, Any], dict[str, Any]]:
    folder = Path(__file__).parent
    generated = json.loads((folder / "architectures.json").read_text())
    return generated, tomllib.loads((folder / "traits.toml").read_text())
