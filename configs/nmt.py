"""A translator that fits your own files (`data.path`), or else learns German number words."""

from ml_collections import ConfigDict

from adv_lm import nmt
from adv_lm.nmt.sizes import SAMPLE


def get_config(variant: str = "") -> ConfigDict:
    config = nmt.default_config()
    # None leaves a key to be chosen from the corpus. A toy model is the same for any corpus.
    config.update_from_flattened_dict(SAMPLE if "tiny" in variant else dict.fromkeys(SAMPLE))
    config.model.pre_norm = True
    config.averaged_checks = 1
    config.adversary.alpha = 0.0  # see docs/adversary.md
    config.optimizer.schedule = "linear"
    return nmt.with_variant(config, variant)
