"""Make a model on dummy weights spread its tokens over the experts, as a lone layer's are."""

import re

import torch

_DRAWN = re.compile(r"(^|\.)(embed_tokens|embedding|(?P<router>gate|router))\.weight$")
_ZEROED = re.compile(r"(^|\.)(gate\.bias|router\.bias|e_score_correction_bias|expert_bias)$")


@torch.inference_mode()
def spread_routing(model: torch.nn.Module) -> None:
    """Reset the routers and the embedding, so that tokens spread over the experts.

    Dummy weights are so small that a router's bias would send every token the same way. A large
    embedding keeps the tokens apart in every block. This works in place, so the engine's CUDA
    graphs see it.
    """
    for seed, (name, parameter) in enumerate(model.named_parameters()):
        if _ZEROED.search(name):
            parameter.zero_()
        elif (
            (drawn := _DRAWN.search(name))
            and parameter.is_floating_point()
            and parameter.itemsize > 1
        ):
            # Larger logits would saturate a sigmoid, and its ties go to the same few experts.
            spread = parameter.shape[-1] ** -0.5 if drawn["router"] else 1
            generator = torch.Generator(parameter.device).manual_seed(seed)
            parameter.normal_(std=spread, generator=generator)
