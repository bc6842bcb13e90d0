"""Give the names that a quantisation config may have for each module of a block."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable

from narrowbench.matrix.catalog.models.architectures import Architecture, module_words

_MULTIMODAL_ROOTS = (
    "model.language_model.layers",
    "language_model.model.layers",
    "language_model.layers",
    "thinker.model.layers",
)
# What checkpoints call each parent of `parts.py`. The first is the usual name.
_PARENTS = {
    "self_attn": ("self_attn", "attn", "attention", "mixer", "self_attention", "attn.attention"),
    "linear_attn": ("linear_attn",),
    "indexer": ("indexer",),
    "mamba": ("mamba", "mixer"),
    "mlp": ("mlp", "feed_forward", "ffn", "mixer", "shared_mlp", "block_sparse_moe", ""),
    "sparse": ("mlp", "block_sparse_moe", "feed_forward", "ffn", "moe", "mixer", ""),
    "moe": ("", "moe"),
    "shared_experts": ("shared_experts", "shared_expert", "share_expert", "shared_mlp"),
}
_QKV = ("query_key_value", "c_attn", "att_proj")
# Other names of a module, which count only in an architecture that has them.
_RARE = {
    "q_proj": (*_QKV, "q_gate_proj", "to_q"),
    "k_proj": (*_QKV, "to_k"),
    "v_proj": (*_QKV, "to_v"),
    "o_proj": ("dense", "out_proj", "c_proj", "to_out", "attn_out"),
    "g_proj": ("linear_gate",),
    "out_proj": ("o_proj",),
    "gate_proj": ("input_linear", "c_fc_0", "linear_gate", "ff_proj"),
    "up_proj": ("input_linear", "c_fc_1", "dense_h_to_4h", "fc_in", "ff_proj"),
    "down_proj": ("output_linear", "dense_4h_to_h", "fc_out", "ff_out"),
    "in_proj_q": ("q_proj", "in_proj"),
    "in_proj_k": ("k_proj", "in_proj"),
    "in_proj_v": ("v_proj", "in_proj"),
    "in_proj_z": ("g_proj", "in_proj"),
    "in_proj_b": ("b_proj", "in_proj"),
    "in_proj_a": ("a_proj", "in_proj"),
}
# The engines' names for weights that they fuse.
_FUSED = ("qkv_proj", "gate_up_proj", "fused_qkv_a_proj", "in_proj_qkvz", "in_proj_ba")
# An expert's matrices: their names where each expert is a module, and where all are one tensor.
_MATRICES = {
    "gate": ("gate_proj|w1", "experts.gate_up_proj|experts.fc1|input_linear|gate_proj"),
    "up": ("up_proj|w3", "experts.gate_up_proj|experts.up_proj|experts.fc1|input_linear|up_proj"),
    "down": ("down_proj|w2", "experts.down_proj|experts.fc2|output_linear|down_proj"),
}
_OUTSIDE_BLOCKS = re.compile(
    r"vis(ion|ual)|vit|image|img|audio|speech|talker|modal|mm_|projector|merger|connector"
    r"|emb|wte|wpe|head|output_layer|score|classifier|mtp|nextn|eh_proj",
    re.IGNORECASE,
)
_NO_MATRIX = re.compile(
    r"norm|^ln|bias|conv|rotary|act_fn|drop|scale|^(weight|gate|router|layer|linear|model|proj)$",
    re.IGNORECASE,
)
_IN_BLOCK = re.compile(r"(?:^|\.)(?:layers|h)\.(\d{1,9}|\*)\.(.*)")


class ModuleNames:
    """The names come from the architecture. For a part that it lacks, the lists give them away."""

    def __init__(self, architecture: Architecture, patterns: Iterable[str]) -> None:
        self._namings = architecture.namings
        self._patterns = list(patterns)
        self._text = "\n".join(self._patterns).replace("\\.", ".")
        self._words = set(re.findall(r"\w+", self._text))
        self._real = {name for naming in self._namings for name in naming.modules}
        self._paths: dict[tuple[str, str], list[str]] = {}
        self._roots = self._find_roots()
        named = Counter(re.findall(r"experts\.(\d{1,9})\b", self._text)).most_common()
        self._listed_experts = {int(number) for number, _ in named[:1] + named[-1:]}

    def of_dense(self, index: int, parent: str, module: str) -> list[str]:
        """Give every name of this module. Its usual names are set apart by |."""
        if (parent, module) not in self._paths:
            usual = module.split("|")
            real = self.real_paths(parent, module)
            fused = [
                f"{path.rpartition('.')[0]}.{name}"
                for path, name in itertools.product(real, usual)
                if name in _FUSED and name in self._words
            ]
            found = real + [path for path in fused if path not in self._real]
            self._paths[parent, module] = found or self._likely_paths(parent, usual)
        return self._in_block(index, self._paths[parent, module])

    def of_expert(self, index: int, parent: str, matrix: str, expert: int) -> list[str]:
        """Give every name of one expert's gate, up or down matrix."""
        if (parent, matrix) not in self._paths:
            self._paths[parent, matrix] = self._expert_paths(parent, matrix)
        paths = [path.replace(".0.", f".{expert}.") for path in self._paths[parent, matrix]]
        return self._in_block(index, paths)

    def telling_experts(self, count: int) -> list[int]:
        """Pick the few experts that show whether the lists treat them all alike."""
        return sorted({0, count - 1} | {n for n in self._listed_experts if n < count})

    def real_paths(self, parent: str, module: str) -> list[str]:
        """Give the architecture's own names for a module: at most one under each parent."""
        names = module.split("|")
        names += _RARE.get(names[0], ())
        found = (
            next((path for path in _joined([own], names) if path in naming.modules), "")
            for naming in self._namings
            for own in _joined(*map(_PARENTS.__getitem__, parent.split(".")))
        )
        return list(dict.fromkeys(filter(None, found)))

    def unknown(self, blocks: int, *, is_multimodal: bool) -> str | None:
        """Find a listed name that is no known module's. Call it once every block is read."""
        paths = [*self._real, *_FUSED, *itertools.chain(*self._paths.values())]
        own = set(re.findall(r"\w+", " ".join(paths)))
        anywhere = " ".join([*own, *module_words(), *_MULTIMODAL_ROOTS, "FusedMoE RoutedExperts"])
        # Names that differ only in their experts' numbers need one look.
        for pattern in dict.fromkeys(re.sub(r"(?<=experts\.)\d+", "0", x) for x in self._patterns):
            inside = None if pattern.startswith("re:") else _IN_BLOCK.search(pattern)
            prefix = pattern[: inside.start()] if inside else pattern
            if _OUTSIDE_BLOCKS.search(prefix):
                continue
            if inside and (not prefix or any(prefix.strip("*") in x for x in self._roots)):
                if inside[1] != "*" and int(inside[1]) >= blocks:  # Multi-token prediction.
                    continue
                words = _words(inside[2]) - own
                known = " ".join(own) if "*" in inside[2] else ""
            else:
                words, known = set() if is_multimodal else _words(pattern), anywhere
            if any(word not in known and not _NO_MATRIX.search(word) for word in words):
                return pattern
        return None

    def _find_roots(self) -> list[str]:
        own = [naming.root for naming in self._namings]
        named = [x for x in _MULTIMODAL_ROOTS if x.rpartition(".")[0] + "." in self._text]
        if named:  # Its own root is then only another spelling, which a list may also use.
            own = [x for x in own if re.search(rf"(?<![\w.]){re.escape(x)}", self._text)]
        return list(dict.fromkeys(named + own))

    def _expert_paths(self, parent: str, matrix: str) -> list[str]:
        apart, together = (names.split("|") for names in _MATRICES[matrix])
        apart = [f"experts.0.{name}" for name in apart]
        paths = self.real_paths(parent, "|".join(apart))
        # A bare name under `mlp` is the dense MLP's.
        tensors = [
            path
            for path in self.real_paths(parent, "|".join(together))
            if re.search(r"^moe\.|experts\.|put_linear", path)
        ]
        holders = [path.partition("experts")[0].rpartition(".")[0] for path in paths + tensors]
        holders = list(dict.fromkeys(holders)) or self._likely_paths(parent, [""])
        if not paths or any(name in self._text for name in together if "." in name):
            paths += tensors or _joined(holders, together[:1])
        # Quantisers make each expert a module, under the names that transformers has.
        unfused = _joined(holders, [x for x in apart if not tensors or x[10:] in self._words])
        return list(dict.fromkeys(paths + unfused + _joined(holders, ["experts"])))

    def _likely_paths(self, parent: str, names: list[str]) -> list[str]:
        choices = (
            [name for name in options if name in self._words] or options[:1]
            for options in map(_PARENTS.__getitem__, parent.split("."))
        )
        return _joined(*choices, names)

    def _in_block(self, index: int, paths: list[str]) -> list[str]:
        return [f"{root}.{index}.{path}" for root in self._roots for path in paths]


def _joined(*choices: Iterable[str]) -> list[str]:
    return [".".join(filter(None, steps)) for steps in itertools.product(*choices)]


def _words(pattern: str) -> set[str]:
    text = re.sub(r"^re:|\\[A-Za-z]|\[[^]]*]", " ", pattern)
    return set(re.findall(r"[A-Za-z_]\w+", text))
