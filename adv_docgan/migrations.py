"""The steps that bring stored document runs to each later format."""

from adv_core.migrations import Step

STEPS = {
    2: Step(
        added={
            "data.ngram_size": 0,
            "model.word_dropout": 0.3,
            "model.temperature": 0.4,
            "optimizer.name": "adam",
            "optimizer.weight_decay": 0.0,
        },
        kept={"data.hold_out": "rows", "data.word_rule": "english"},
    ),
}
