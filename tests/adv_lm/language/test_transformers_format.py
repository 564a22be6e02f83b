"""The files of a `transformers` folder, read and written. `reference` stands in for PyTorch."""

import importlib.util
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy
import tokenizers

from adv_core import load_config, load_run, train
from adv_lm.hub import export
from adv_lm.hub.gpt2 import GPT2
from adv_lm.hub.source import Pretrained
from adv_lm.tokenizers.byte_pairs import BytePairs
from tests.adv_lm.gpt import reference

LINE = "our guide counts the tide, ÿ Ċ Ā 日本 ."
TEMPLATE = "{% for m in messages %}<|user|>{{ m.content }}{{ eos_token }}{% endfor %}"
ADDED = {"<|user|>": 301, "okapi": 300, "<end>": 302, "[PAD]": 303}
ROLES = {"eos_token": "<end>", "pad_token": {"content": "[PAD]", "lstrip": False}}
LISTED = {str(i): {"content": text, "special": text != "okapi"} for text, i in ADDED.items()}
CHAT_FILES = {
    "older": {
        "added_tokens.json": ADDED,
        "special_tokens_map.json": ROLES | {"additional_special_tokens": ["<|user|>"]},
        "tokenizer_config.json": {"chat_template": TEMPLATE, "eos_token": "<|endoftext|>"},
    },
    "newer": {
        "tokenizer_config.json": ROLES | {"added_tokens_decoder": LISTED, "chat_template": "old"},
        "chat_template.jinja": TEMPLATE,
    },
}


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return folder


def chat_model(folder, kind="newer"):
    return write_files(reference.write_model(folder, vocab_size=306), CHAT_FILES[kind])


def with_tables(folder, **tables):
    """Gives the model these of `wte` and `lm_head`, each as a multiple of its embedding."""
    tensors, _ = reference.read_model(folder)
    table = tensors.pop("wte.weight")
    tensors |= {f"{name}.weight": factor * table for name, factor in tables.items()}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    return table


def read(folder, stem):
    return json.loads((folder / f"{stem}.json").read_bytes())


def exported(folder, tokenizer, extras=None, context=32):
    params = GPT2.our_params(reference.random_tensors(len(tokenizer), 8, 2, context), 2)
    config = load_config("gpt")
    config.model.update(embedding_size=8, layers=2, heads=2, context=context)
    folder.mkdir()
    export.write_model(folder, config, params, tokenizer, extras)
    return folder


@pytest.mark.parametrize(
    ("says_tied", "tables", "head"),
    [
        (True, {"wte": 1}, None),
        (True, {"lm_head": 1}, None),
        (True, {"wte": 1, "lm_head": 1}, None),
        (True, {"wte": 1, "lm_head": 2}, 2),
        (False, {"wte": 1, "lm_head": 1}, 1),
    ],
)
def test_the_head_is_tied_where_transformers_5_ties_it(says_tied, tables, head, tmp_path):
    table = with_tables(reference.write_model(tmp_path, tie_word_embeddings=says_tied), **tables)
    model = Pretrained(str(tmp_path))
    params = model.params(2)
    assert model.settings()["model.tied"] == (head is None) == ("output_embedding" not in params)
    np.testing.assert_array_equal(params["embedding"], table)
    np.testing.assert_array_equal(params.get("output_embedding", table), (head or 1) * table)


@pytest.mark.parametrize("kind", CHAT_FILES)
@pytest.mark.parametrize("has_definition", [True, False])
def test_added_tokens_and_their_roles_are_read_and_written(kind, has_definition, tmp_path):
    folder = chat_model(tmp_path / "in", kind)
    write_files(folder, {"generation_config.json": {"eos_token_id": [299, 301, 7]}})
    if not has_definition:
        (folder / "tokenizer.json").unlink()
        write_files(folder, {"vocab.json": read(folder, "vocab") | {"<|endoftext|>": 299}})
    model = Pretrained(str(folder))
    tokenizer = model.tokenizer()
    assert tokenizer.encode_open(["okapi<|user|><end>[PAD]"]) == [[300, 301, 302, 303]]
    assert (tokenizer.start_id, tokenizer.end_id, len(tokenizer)) == (299, 302, 306)
    assert [token for token in tokenizer.banned if token > 298] == [299, 301, 303, 304, 305]

    out = exported(tmp_path / "out", tokenizer, model.extras())
    about = read(out, "tokenizer_config")
    assert (about["eos_token"], about["pad_token"]) == ("<end>", "[PAD]")
    assert about["chat_template"] == TEMPLATE
    assert (read(out, "config")["eos_token_id"], read(out, "config")["pad_token_id"]) == (302, 303)
    assert read(out, "generation_config")["eos_token_id"] == [302, 299, 301]


def test_named_chat_templates_are_kept(tmp_path):
    write_files(chat_model(tmp_path), {"additional_chat_templates/tool_use.jinja": "tools"})
    templates = Pretrained(str(tmp_path)).extras().tokenizer["chat_template"]
    named = {one["name"]: one["template"] for one in templates}
    assert named == {"default": TEMPLATE, "tool_use": "tools"}


def test_a_pad_token_without_a_row_gives_way_to_the_end_token(tmp_path):
    files = {"added_tokens.json": {"[PAD]": 300}, "tokenizer_config.json": {"pad_token": "[PAD]"}}
    model = Pretrained(str(write_files(reference.write_model(tmp_path / "in"), files)))
    out = exported(tmp_path / "out", model.tokenizer(), model.extras())
    assert read(out, "tokenizer_config")["pad_token"] == "<|endoftext|>"
    assert read(out, "config")["pad_token_id"] == 299


@pytest.mark.parametrize(("context", "max_length"), [(32, 32), (20, 19)])
def test_a_model_with_no_special_token_can_pad_and_splits_text_as_before(
    context, max_length, tmp_path
):
    tokenizer = BytePairs.fit([LINE], 270)
    out = exported(tmp_path / "out", tokenizer, context=context)
    about = read(out, "tokenizer_config")
    written = tokenizers.Tokenizer.from_file(str(out / "tokenizer.json"))
    assert written.get_vocab_size() == len(tokenizer)
    assert [written.encode(f"{LINE}\n").ids] == tokenizer.encode([LINE])
    pad_id = read(out, "config")["pad_token_id"]
    assert written.encode(about["pad_token"]).ids == [pad_id]
    assert tokenizer.spellings[pad_id] == b"\xff"
    assert "eos_token" not in about
    assert about["model_input_names"] == ["input_ids", "attention_mask"]
    assert read(out, "generation_config")["max_length"] == max_length
    assert Pretrained(str(out)).tokenizer().encode([LINE]) == tokenizer.encode([LINE])


def test_an_untied_head_and_a_chat_template_pass_through_a_run_and_its_child(tiny, tmp_path):
    folder = chat_model(tmp_path / "in")
    table = with_tables(folder, wte=1, lm_head=-1)
    train(tiny("gpt2", model__pretrained=str(folder), max_steps=5), tmp_path / "parent")
    shutil.rmtree(folder)
    train(tiny("gpt2", init_from=str(tmp_path / "parent"), max_steps=0), tmp_path / "child")
    shutil.rmtree(tmp_path / "parent")
    run = load_run(tmp_path / "child")
    assert 0 < np.abs(run.output_embedding + table).max() < 0.01
    run.export(folder, format="transformers")
    assert read(folder, "tokenizer_config")["chat_template"] == TEMPLATE
    assert read(folder, "config")["tie_word_embeddings"] is False

    model, ids = reference.read_model(folder), [299, *run.targets(LINE)]
    expected = reference.log_probabilities(*model, ids).sum()
    assert run.score(LINE)[0]["log_prob"] == pytest.approx(expected, abs=1e-3)
    assert run.evaluate(LINE)["loss"] == pytest.approx(-expected / (len(ids) - 1), rel=1e-5)


CHECK = """
import json, sys, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained("model")
tokenizer = transformers.AutoTokenizer.from_pretrained("model")
start = tokenizer.decode(model.config.bos_token_id)
batch = tokenizer([f"{start}{line}\\n" for line in sys.argv[1:]], padding=True, return_tensors="pt")
log_p = model(**batch).logits[:, :-1].log_softmax(-1).gather(-1, batch.input_ids[:, 1:, None])
print(json.dumps((log_p[..., 0] * batch.attention_mask[:, 1:]).sum(-1).tolist()))
pipe = transformers.pipeline("text-generation", "model", do_sample=False)
pipe.tokenizer.padding_side = "left"
alone, together = (pipe(["our guide counts", "the"], batch_size=n) for n in (1, 2))
assert alone[0] == together[0]
assert alone[1][0]["generated_text"].startswith(together[1][0]["generated_text"].rstrip("\\ufffd"))
"""


@pytest.mark.slow
@pytest.mark.parametrize("pretrained", [False, True])
def test_transformers_scores_a_padded_batch_as_we_do_and_generates(pretrained, tiny, tmp_path):
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        pytest.skip("needs torch and transformers")
    config, lines = tiny("gpt", window__length=32), ["our guide counts ÿ Ċ Ā", "the"]
    if pretrained:
        with_tables(chat_model(tmp_path / "in"), wte=1, lm_head=-1)
        config = tiny("gpt2", model__pretrained=str(tmp_path / "in"), max_steps=2)
    run = train(config, tmp_path / "run")
    run.export(tmp_path / "model", format="transformers")
    theirs = subprocess.check_output([sys.executable, "-c", CHECK, *lines], cwd=tmp_path)
    assert json.loads(theirs) == pytest.approx([x["log_prob"] for x in run.score(lines)], abs=1e-3)
