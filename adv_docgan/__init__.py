"""The adversarial document model of Glover (2016), and its baselines."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from adv_docgan.estimator import AdversarialDocumentModel

__all__ = ["AdversarialDocumentModel"]


def __getattr__(name: str) -> Any:
    """Loads the estimator on first use, so that `adv_docgan.losses` needs only JAX."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("adv_docgan.estimator"), name)
