"""The steps that bring stored runs of both softmax models to each later format."""

from adv_core.migrations import Settings, Step

_LOSS_IN_FORMAT_3 = {"loss.name": "adversarial", "adversary.input_epsilon": 0.0}


def _bleu_tokenizer_by_language(settings: Settings) -> Settings:
    """13a was every language's default, and scores Chinese 0. Where it is right, auto picks it."""
    if settings["evaluation.tokenizer"] == "13a":
        return {"evaluation.tokenizer": "auto"}
    return {}


def _without_idle_sampling(settings: Settings) -> Settings:
    """A share of under one epoch stood for the full softmax throughout."""
    if round(settings.get("sampled_softmax.share", 0) * settings["epochs"], 6) < 1:
        return {"sampled_softmax.share": 0.0}
    return {}


LANGUAGE_MODEL = {
    2: Step(
        added={
            "data.subwords": None,
            "model.body": "lstm",
            "model.layers": 4,
            "model.heads": 4,
            "model.feed_forward": None,
            "model.context": None,
            "model.pretrained": "",
            "adversary.margin": 0.0,
            "sampled_softmax.share": 0.0,
            "sampled_softmax.words": 1024,
            "dynamic.bias_factor": 1.0,
            "cache.enabled": False,
            "cache.tune_tokens": 20_000,
        },
        kept={
            "data.tokenizer": "words",
            "data.hold_out": "tail",
            "data.strip_labels": False,
            "finetune.stop": "patience",
        },
    ),
    3: Step(
        added={
            **_LOSS_IN_FORMAT_3,
            "steps": None,
            "validate_every": None,
            "model.tied": True,
            "data.prompt_column": "",
            "data.response_column": "",
            "evaluation.generate": False,
            "model.key_value_heads": None,
            "rematerialise": False,
            "lora.rank": 0,
            "lora.scale": 2.0,
            "lora.targets": "",
            "optimizer.embedding_factor": 1.0,
            "optimizer.embedding_l2": 0.0,
            "data.layout": "auto",
        },
        kept={
            "min_steps": 0,
            "data.unit": "line",
            "data.strip_labels": True,
            "cpu_bfloat16": False,
        },
        convert=_without_idle_sampling,
    ),
}

TRANSLATION = {
    2: Step(
        added={
            "data.columns": "",
            "r_drop": 0.0,
            "adversary.margin": 0.0,
            "optimizer.name": "adamw",
        },
        kept={"data.hold_out": "rows", "row_multiple": 1},
        convert=_bleu_tokenizer_by_language,
    ),
    3: Step(
        added={**_LOSS_IN_FORMAT_3, "data.varied": 0.0},
        kept={"data.spaces": "plain", "cpu_bfloat16": False},
    ),
}
