"""Names of environments, as people write them."""


def is_in(place: str, env: str) -> bool:
    """Tell whether `place` names this environment.

    The version may be left out, as in vllm or vllm+mine.
    """
    (wanted, _, wanted_label), (pin, _, label) = place.partition("+"), env.partition("+")
    return (pin == wanted or pin.startswith(f"{wanted}-")) and label == wanted_label
