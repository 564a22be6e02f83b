"""The trained runs that commands are timed on, and their copies for the peers.

Each is made once, in the benchmark's folder. A finished run that you put in its place is used.
"""

import json
import shutil
from pathlib import Path
from typing import Any

import adv_core
from adv_core.storage import write_json
from benchmarks import inputs
from benchmarks.cases import Command, Request

# An untrained translator ends no sentence. With no room for its source's length, each gets this.
_FORCED_LENGTH, _NO_RATIO = 11, 1e-3
_BRIEF = {"max_eval_batches": 1, "decoding.beam": 1}
_TINY = _BRIEF | {"steps": 400, "optimizer.warmup_steps": 50, "r_drop": 0.0, "averaged_checks": 0}
_BASE = _BRIEF | {"max_steps": 0, "decoding.length_ratio": _NO_RATIO, "data.subwords": 10_000}

RUNS: dict[str, tuple[str, str, dict[str, Any]]] = {  # the config, the corpus and the changes
    "tiny": ("multi30k_tiny", "pairs", _TINY),
    "base": ("wmt14_base", "pairs", _BASE | {"data.max_length": 64}),
    "gpt": ("gpt", "paragraphs", {"max_steps": 100}),
    "llama": ("llama", "chats", {"max_steps": 0, "batch_size": 1, "max_eval_batches": 1}),
    "adm": ("adm", "paragraphs", {"max_steps": 50}),
}


def trained(name: str, folder: Path) -> Path:
    """Returns a run's folder, once it is finished."""
    workdir = folder / "runs" / name
    if not (workdir / "results.json").exists():
        config_name, corpus, changes = RUNS[name]
        config = adv_core.load_config(config_name)
        config.update_from_flattened_dict(changes | {"data.path": inputs.corpus(corpus, folder)})
        adv_core.train(config, workdir)
    return workdir


def prepare(case: Command, folder: Path) -> Request:
    """Returns the case's job, once its run, the peers' copies and its input are in the folder."""
    workdir, export = trained(case.run, folder), folder / "exports" / case.run
    if not (export / "settings.json").exists():
        shutil.rmtree(export, ignore_errors=True)
        export.mkdir(parents=True)
        write_json(export / "settings.json", _export(adv_core.load_run(workdir), export))
    path = folder / f"{case.input}_{case.size}.txt"
    if not path.exists():
        inputs.write(path, inputs.lines(case.input, case.size))
    return Request(case.name, case.flags, str(path), str(workdir), str(export))


def _export(run: Any, folder: Path) -> dict[str, Any]:
    """Writes the peers' copies of a run, and returns the settings that go with them."""
    config = run.config
    if config.task == "documents":
        from benchmarks.commands import scikit

        texts = Path(config.data.path).read_text(encoding="utf-8").splitlines()
        scikit.fit(texts, config.data.max_vocabulary, config.model.size, folder)
        return {}
    if config.task == "translation":
        run.export(folder / "ct2", format="ctranslate2")
        is_forced = config.decoding.length_ratio == _NO_RATIO
        return {"forced_length": _FORCED_LENGTH if is_forced else None}

    from ctranslate2.converters import TransformersConverter
    from transformers import AutoTokenizer

    run.export(folder / "transformers", format="transformers")
    TransformersConverter(str(folder / "transformers")).convert(str(folder / "ct2"))
    converted = json.loads((folder / "ct2" / "config.json").read_bytes())
    unnamed = {key: "" for key, x in converted.items() if key.endswith("_token") and x is None}
    write_json(folder / "ct2" / "config.json", converted | unnamed)  # it cannot load a null
    settings = {"context": config.model.context, "start": [run.vocabulary.start_id]}
    if not run.has_chats:
        return settings | {"template": "{}"}
    tokenizer: Any = AutoTokenizer.from_pretrained(folder / "transformers")
    chat = [{"role": "user", "content": "{}"}]
    template = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    return settings | {"start": [], "template": template}
