"""PyTorch's layers, with the weights of Flax's."""

from torch import Tensor, nn


def linear(params: dict[str, Tensor]) -> nn.Linear:
    """From `nn.Dense`."""
    layer = nn.Linear(*params["kernel"].shape, bias="bias" in params)
    bias = {"bias": params["bias"]} if "bias" in params else {}
    layer.load_state_dict({"weight": params["kernel"].t()} | bias)
    return layer


def layer_norm(params: dict[str, Tensor]) -> nn.LayerNorm:
    """From `nn.LayerNorm`."""
    layer = nn.LayerNorm(len(params["scale"]))
    layer.load_state_dict({"weight": params["scale"], "bias": params["bias"]})
    return layer
