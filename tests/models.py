"""A tiny run of each model on made-up data, as the command's flags or a config."""

import json

from adv_core import load_config
from adv_core.config import override
from tests.adv_docgan.conftest import labelled_texts
from tests.adv_lm.nmt.conftest import SPLITS
from tests.support import sentences

# The language model averages from its second epoch, and then fine-tunes. Every dropout is on.
_RECIPES = {
    "lm": "wt2_mos:tiny checkpoint_every=10 dynamic.tune=False window.variable=False",
    "nmt": "nmt:tiny data.subwords=320 model.width=8 model.feed_forward=16 decoding.beam=2 "
    "adversary.alpha=0.005",
    "adm": "adm:tiny,paper figures=False model.size=8 steps=120 validate_every=20",
    "gpt": "gpt:tiny model.layers=1 model.embedding_size=8 data.subwords=280",
}
MODELS = ["lm", "nmt", "adm"]


def write_data(model, folder):
    name, lines = {
        "lm": ("text.txt", sentences(400)),
        "gpt": ("text.txt", sentences(400)),
        "nmt": ("pairs.tsv", map("\t".join, SPLITS["train"])),
        "adm": (
            "posts.jsonl",
            [json.dumps({"label": a, "text": b}) for a, b in labelled_texts(90)],
        ),
    }[model]
    (folder / name).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return folder / name


def flags_of(model, data, **changes):
    name, *settings = _RECIPES[model].split()
    values = dict(setting.split("=") for setting in settings) | {"data.path": data} | changes
    return [f"--config={name}", *(f"--config.{key}={value}" for key, value in values.items())]


def config_of(model, data, **changes):
    name, *settings = flags_of(model, data, **changes)
    config = load_config(name.removeprefix("--config="))
    for setting in settings:
        override(config, *setting.removeprefix("--config.").split("=", 1))
    return config
