"""SGLang's tile files. Each Triton version has a folder, and the user's hides its own."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from narrowbench.harness.adapters.common.expert_tiles import ExpertTiles, arguments_given
from narrowbench.harness.records.tiles import Entry, Schedule, TileChoice, spans_of


class SglangTiles(ExpertTiles):
    variable = "SGLANG_MOE_CONFIG_DIR"

    def kernel(self) -> Any:
        from sglang.kernels.ops.moe.fused_moe_triton_kernels import fused_moe_kernel

        return fused_moe_kernel

    def override(self, entry: Entry) -> AbstractContextManager[None]:
        from sglang.srt.layers.moe.moe_runner.triton_utils import override_config

        manager: AbstractContextManager[None] = override_config(entry)
        return manager

    def schedule(self, run: Callable[[], Any]) -> Schedule:
        import triton
        from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe, get_config_file_name

        asked = arguments_given(fused_moe, "try_get_optimal_moe_config", run)

        def choose(tokens: int) -> TileChoice:
            up, (down, _) = fused_moe.try_get_optimal_moe_config(**asked | {"M": tokens})
            return TileChoice(up, down or up)

        count, _, width = asked["w2_shape"]
        kind = asked["dtype"], asked["block_shape"], asked["per_channel_quant"]
        name = partial(get_config_file_name, count, width, *kind)
        folder = f"configs/triton_{triton.__version__.replace('.', '_')}"
        return Schedule(
            variable=self.variable,
            up_path=f"{folder}/{name()}",
            down_path=f"{folder}/{name(down_moe=True)}",
            spans=spans_of(choose),
        )

    def forget_files(self) -> None:
        from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe_triton_config

        fused_moe_triton_config.get_moe_configs.cache_clear()
