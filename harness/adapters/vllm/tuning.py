"""vLLM's tile files. It looks in the user's folder first, and then among its own files."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from narrowbench.harness.adapters.common.expert_tiles import ExpertTiles, arguments_given
from narrowbench.harness.records.tiles import Entry, Schedule, TileChoice, spans_of


class VllmTiles(ExpertTiles):
    variable = "VLLM_TUNED_CONFIG_FOLDER"

    def kernel(self) -> Any:
        from vllm.model_executor.layers.fused_moe.fused_moe import fused_moe_kernel

        return fused_moe_kernel

    def override(self, entry: Entry) -> AbstractContextManager[None]:
        from vllm.model_executor.layers.fused_moe import override_config

        manager: AbstractContextManager[None] = override_config(entry)
        return manager

    def schedule(self, run: Callable[[], Any]) -> Schedule:
        from vllm.model_executor.layers.fused_moe import fused_moe
        from vllm.model_executor.layers.fused_moe.experts import triton_moe

        asked = arguments_given(triton_moe, "try_get_optimal_moe_config", run)
        count, _, width = asked["w2_shape"]
        layer, block = (count, width, asked["dtype"]), asked["block_shape"]
        # A second file that it ships would go on applying, unless the folder has one too.
        downs = block and fused_moe.get_moe_configs(*layer, *block, down_moe=True)

        def choose(tokens: int) -> TileChoice:
            up = fused_moe.try_get_optimal_moe_config(**asked | {"M": tokens})
            return TileChoice(
                up, downs[min(downs, key=lambda m: abs(m - tokens))] if downs else None
            )

        name = fused_moe.get_config_file_name(*layer, block)
        return Schedule(
            variable=self.variable,
            up_path=name,
            down_path=f"{name.removesuffix('.json')}_down.json",
            spans=spans_of(choose),
        )

    def forget_files(self) -> None:
        from vllm.model_executor.layers.fused_moe.fused_moe import get_moe_configs

        get_moe_configs.cache_clear()
