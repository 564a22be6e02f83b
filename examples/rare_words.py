"""A margin that is larger for rare words, and a config that trains with it."""

from adv_core import load_config
from adv_lm.registry import register_loss


@register_loss("rare_words")
def rare_words(tokens, size=1.0):
    margin = size / (1 + tokens.counts[tokens.targets]) ** 0.25
    return tokens.cross_entropy(margin=margin), {"margin": margin}


def get_config(variant=""):
    config = load_config(f"lm:{variant}")
    config.loss.name, config.loss.options = "rare_words", {"size": 1.0}
    return config
