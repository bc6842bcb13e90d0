"""How long a sequence a model takes."""

from narrowbench.harness.records.advice_request import Traffic
from narrowbench.matrix.base.errors import UsageError
from narrowbench.matrix.catalog.models.config import Config

_LARGEST_FACTOR = 1 << 20


def most_tokens(config: Config) -> int | None:
    """Give a length of sequence beyond which no engine serves a model, if its config states one."""
    if not config.get("max_position_embeddings"):
        return None
    stated = config.size("max_position_embeddings")
    rope = config.table("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    factor = rope.get("factor")
    trained = rope.count("original_max_position_embeddings") or stated
    is_extended = isinstance(factor, int | float) and 1 < factor < _LARGEST_FACTOR
    return max(stated, int(trained * factor)) if is_extended else stated


def require_within_context(model: str, most: int | None, traffic: Traffic) -> None:
    tokens = traffic.prompt_tokens + traffic.output_tokens
    if most and tokens > most:
        raise UsageError(
            f"--prompt-tokens and --output-tokens make {tokens} tokens, "
            f"but {model} takes at most {most}"
        )
