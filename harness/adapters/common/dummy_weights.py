"""Draw an engine's dummy weights again, so that they take as long as real ones."""

import re

import torch

from narrowbench.harness.formats.elements import E8M0_BIAS

_EMBEDDING = re.compile(r"(^|\.)(embed_tokens|embedding)\.weight$")
_ROUTER = re.compile(r"(^|\.)(gate|router)\.weight$")
_ROUTER_BIAS = re.compile(r"(^|\.)(gate\.bias|router\.bias|e_score_correction_bias|expert_bias)$")
_WEIGHT = re.compile(r"[._](q?weight|weight_packed)$")
_SCALE = re.compile(r"weight_scale(?P<of_blocks>_inv)?$")
_NORM = re.compile(r"norm\.weight$")
# It gives quantised weights about the size of real ones, and is a normal number in FP8.
_SCALE_EXPONENT = -6
# Far above a block's output. Attention would otherwise soon make a prompt's tokens all alike.
_ROUTED_EMBEDDING = 1024
_UNDER_TWO = 0b1011_1111  # Of an FP8 code. That also rules out NaN.


@torch.no_grad()
def redraw(model: torch.nn.Module) -> None:
    """Spread the tokens over the experts, and give quantised weights random bits.

    An engine leaves a router's bias to send every token the same way. It may also leave weights at
    zero, or norms so small that an FP8 cache holds zeros. A GPU then draws less power, and runs
    faster.
    """
    has_routers = bool(routers(model))
    for seed, (name, parameter) in enumerate(model.named_parameters()):
        data, generator = parameter.data, torch.Generator(parameter.device).manual_seed(seed)
        if _ROUTER_BIAS.search(name):
            data.zero_()
        elif _NORM.search(name):
            data.fill_(1)
        elif scale := _SCALE.search(name):
            if data.dtype == torch.uint8:
                data.fill_(E8M0_BIAS + _SCALE_EXPONENT)
            elif scale["of_blocks"] or data.itemsize == 1:  # Both engines draw the others small.
                data.fill_(2**_SCALE_EXPONENT)
        elif is_quantised(data):
            if _WEIGHT.search(name):
                _fill_bits(data, generator)
        elif _ROUTER.search(name):
            # Larger logits would saturate a sigmoid, and its ties go to the same few experts.
            data.normal_(std=data.shape[-1] ** -0.5, generator=generator)
        elif _EMBEDDING.search(name):
            data.normal_(std=_ROUTED_EMBEDDING if has_routers else 1, generator=generator)


def routers(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {name: weight for name, weight in model.named_parameters() if _ROUTER.search(name)}


def is_quantised(weight: torch.Tensor) -> bool:
    return weight.itemsize == 1 or not weight.is_floating_point()


def _fill_bits(weight: torch.Tensor, generator: torch.Generator) -> None:
    """Fill it in place, since a copy would count against the memory that is left for the cache."""
    codes = weight.view(torch.uint8) if weight.itemsize == 1 else weight
    codes.random_(generator=generator)
    if weight.is_floating_point():
        codes &= _UNDER_TWO
