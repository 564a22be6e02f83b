"""Transformer translation."""

from adv_lm.nmt.config import default_config, use_iwslt14, use_wmt14, with_variant

__all__ = ["default_config", "use_iwslt14", "use_wmt14", "with_variant"]
