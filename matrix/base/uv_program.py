"""Find uv only when it is needed: a host that runs with `--python` may not have it."""

from narrowbench.matrix.base.errors import SetupError


def uv_program() -> str:
    try:
        from uv import find_uv_bin

        return find_uv_bin()
    except (ImportError, FileNotFoundError) as error:
        raise SetupError(
            "uv is missing. Install it with `pip install uv`, or give --python an interpreter "
            "that has the vendor already"
        ) from error
