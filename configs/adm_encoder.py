"""`adm` joined with a pretrained encoder. It needs the extra `encoders`."""

from ml_collections import ConfigDict

from adv_core.config import parse_variants
from adv_docgan import config as documents


def get_config(variant: str = "") -> ConfigDict:
    parse_variants(variant, ["tiny"])  # the others are autoencoders, which take no encoder
    config = documents.default_config()
    documents.use_contrastive_model(config)
    config.model.encoder = "sentence-transformers/all-MiniLM-L6-v2"
    return documents.with_variant(config, variant)
