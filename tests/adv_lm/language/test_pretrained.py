import http.server
import json
import shutil
import socket
import threading

import huggingface_hub.constants
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import tokenizers

from adv_core import UserError, load_config, load_run, train
from adv_lm import losses
from adv_lm.hub.source import Pretrained
from adv_lm.language import evaluation
from adv_lm.language.model import LanguageModel
from tests.adv_lm.gpt import reference
from tests.support import assert_same_bits, sentences

DISTILGPT2 = "distilbert/distilgpt2"
LINE = "our guide counts the tide, 日本 ."


@pytest.fixture
def folder(tmp_path):
    return reference.write_model(tmp_path / "model")


@pytest.fixture(scope="module")
def distilgpt2():
    for file in ("model.safetensors", "generation_config.json"):
        if not isinstance(huggingface_hub.try_to_load_from_cache(DISTILGPT2, file), str):
            pytest.skip(f"needs {DISTILGPT2}, which `make pretrained` downloads")
    return Pretrained(DISTILGPT2)


def expected_score(folder, line):
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    ids = tokenizer.encode(f"<|endoftext|>{line}\n").ids
    return reference.log_probabilities(*reference.read_model(folder), ids).sum()


def test_a_model_is_scored_as_it_is_then_tuned_without_its_folder_and_exported(
    tiny, folder, tmp_path
):
    config = tiny("gpt2", model__pretrained=str(folder), optimizer__learning_rate=0.02, max_steps=0)
    start = train(config, tmp_path / "run")
    before = expected_score(folder, LINE)
    assert start.score(LINE)[0]["log_prob"] == pytest.approx(before, abs=1e-3)
    assert start.evaluate(LINE)["bits_per_byte"] == pytest.approx(
        -before / np.log(2) / len(f"{LINE}\n".encode()), rel=1e-5
    )

    shutil.rmtree(folder)
    config.max_steps = 30
    train(config, tmp_path / "run")
    run = load_run(tmp_path / "run")
    assert run.results["test_bits_per_byte"] < 0.8 * start.results["test_bits_per_byte"]
    assert run.results["start_valid_bits_per_byte"] == start.results["valid_bits_per_byte"]
    assert "<|endoftext|>" not in run.generate(length=2000, temperature=9)
    run.export(folder, format="transformers")
    assert run.score(LINE)[0]["log_prob"] == pytest.approx(expected_score(folder, LINE), abs=1e-3)
    assert_same_bits(Pretrained(str(folder)).params(2), run.params)
    with pytest.raises(UserError, match="does not hold what the run"):
        train(config, tmp_path / "run")


def test_a_models_own_special_tokens_start_and_end_a_text_and_are_not_sampled(tiny, tmp_path):
    folder = reference.write_model(
        tmp_path / "a", vocab_size=305, bos_token_id=300, eos_token_id=301
    )
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.add_special_tokens(["<s>", "</s>", "<unk>"])
    backend.save(str(folder / "tokenizer.json"))
    keys = {"model__context": 8, "max_steps": 0}
    train(tiny("gpt2", model__pretrained=str(folder), **keys), tmp_path / "run")
    run = load_run(tmp_path / "run")
    assert (run.vocabulary.start_id, run.vocabulary.end_id) == (300, 301)
    assert [token for token in run.vocabulary.banned if token > 298] == [299, 300, 302, 303, 304]
    run.export(tmp_path / "b", format="transformers")
    settings = json.loads((tmp_path / "b" / "config.json").read_bytes())
    assert [settings[key] for key in ("bos_token_id", "eos_token_id", "n_positions")] == [
        300,
        301,
        8,
    ]


@pytest.mark.slow
def test_a_run_that_made_its_model_worse_selects_the_start_and_says_so(tiny, tmp_path, capsys):
    train(tiny("gpt"), tmp_path / "first").export(tmp_path / "model", format="transformers")
    with pytest.raises(UserError, match=r"Give it as model\.pretrained"):
        train(tiny("gpt", init_from=str(tmp_path / "model")), tmp_path / "run")
    keys = {"model__pretrained": str(tmp_path / "model"), "optimizer__learning_rate": 0.2}
    results = train(tiny("gpt2", epochs=1, **keys), tmp_path / "run").results
    assert results["valid_bits_per_byte"] == pytest.approx(results["start_valid_bits_per_byte"])
    assert "The starting weights validate better" in capsys.readouterr().err


def test_older_tokenizer_files_a_padded_embedding_and_half_precision_are_read(folder, tmp_path):
    other = reference.write_model(tmp_path / "other", vocab_size=320)
    (other / "tokenizer.json").unlink()
    words = json.loads((other / "vocab.json").read_bytes())
    (other / "vocab.json").write_text(json.dumps(words | {"<|endoftext|>": len(words)}))
    old, new = Pretrained(str(other)).tokenizer(), Pretrained(str(folder)).tokenizer()
    assert (len(old), len(new)) == (320, 300)
    assert old.start_id == new.start_id == 299
    assert old.encode([f"{LINE}<|endoftext|>"]) == new.encode([f"{LINE}<|endoftext|>"])

    tensors, _ = reference.read_model(other)
    for dtype in (np.float16, ml_dtypes.bfloat16):
        rounded = {name: x.astype(dtype) for name, x in tensors.items()}
        safetensors.numpy.save_file(rounded, other / "model.safetensors")
        embedding = Pretrained(str(other)).params(2)["embedding"]
        np.testing.assert_array_equal(embedding, rounded["wte.weight"], strict=True)


@pytest.mark.parametrize(
    ("settings", "files", "message"),
    [
        ({"model_type": "gemma"}, {}, "architecture 'gemma'"),
        ({"activation_function": "relu"}, {}, "activation_function='relu'"),
        ({"tie_word_embeddings": False}, {}, "no tensor 'lm_head"),
        ({"n_head": 3}, {}, "no multiple"),
        ({"n_layer": "2"}, {}, "n_layer='2'"),
        ({"n_layer": 3}, {}, "no tensor 'h.2"),
        ({"n_positions": 64}, {}, "another model's"),
        ({"vocab_size": 280}, {}, "300 tokens.*280"),
        ({}, {"config.json": None}, r"no config\.json"),
        ({}, {"model.safetensors": None}, r"no model\.safetensors"),
        ({}, {"model.safetensors": b"cut"}, "is damaged"),
        ({}, {"tokenizer.json": b"{}"}, "tokenizer.*damaged"),
        ({}, {"added_tokens.json": b"{"}, r"added_tokens\.json is not a JSON object"),
        ({}, {"tokenizer.json": None, "merges.txt": None}, r"no tokenizer\.json"),
    ],
)
def test_a_model_that_cannot_be_used_is_refused_and_leaves_no_run(
    settings, files, message, tiny, tmp_path
):
    folder = reference.write_model(tmp_path / "model", **settings)
    for name, content in files.items():
        (folder / name).write_bytes(content) if content else (folder / name).unlink()
    with pytest.raises(UserError, match=message):
        train(tiny("gpt2", model__pretrained=str(folder)), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_wrong_name_and_a_missing_network_are_told_apart(monkeypatch, tmp_path):
    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(404)
            self.send_header("X-Error-Code", "RepoNotFound")
            self.end_headers()

    def ask(port):
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", f"http://127.0.0.1:{port}")
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        Pretrained("some/model").settings()

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(UserError, match="could not be downloaded"):
        Pretrained("some/model").settings()
    with pytest.raises(UserError, match=r"there is no folder \./model"):
        Pretrained("./model").settings()
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(UserError, match="could not be downloaded"):
            ask(deaf.getsockname()[1])
    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        with pytest.raises(UserError, match="no model that you may read"):
            ask(server.server_port)
        server.shutdown()


def test_distilgpt2_has_its_log_probabilities_and_the_readmes_margin_suits_it(distilgpt2):
    config, tokenizer = load_config("gpt2"), distilgpt2.tokenizer()
    config.update_from_flattened_dict(distilgpt2.settings())
    model, params = LanguageModel.from_config(config, len(tokenizer)), distilgpt2.params(6)
    (ids,) = tokenizer.encode(["I will not go, my lord."])
    assert (tokenizer.start_id, ids) == (50256, [40, 481, 407, 467, 11, 616, 15876, 13, 198])
    (hidden,) = evaluation.measure_lines(
        model, params, [np.array(ids)], lambda _, features, __: features.last_layer, 50256
    )
    plain, perturbed = (
        losses.adversarial_cross_entropy(hidden, params["embedding"], np.array(ids), epsilon)
        for epsilon in (0.0, losses.margin_epsilon(hidden, 0.05))
    )
    expected = [-4.9852, -4.2864, -2.6836, -3.8835, -6.1802, -5.6674, -5.8621, -1.4453, -1.9467]
    np.testing.assert_allclose(-plain, expected, atol=1e-3)  # from transformers 5.27, in float64
    np.testing.assert_allclose(perturbed - plain, 0.05 * (1 - np.exp(-plain)), atol=1e-3)


@pytest.mark.slow
def test_fine_tuned_distilgpt2_improves_and_its_export_scores_alike(distilgpt2, tiny, tmp_path):
    config = tiny("gpt2", model__pretrained=DISTILGPT2, max_eval_batches=1, max_steps=0)
    before = train(config, tmp_path / "run").results["valid_bits_per_byte"]
    config.max_steps = 10
    run = train(config, tmp_path / "run")
    assert run.results["valid_bits_per_byte"] < 0.95 * before
    run.export(tmp_path / "model", format="transformers")
    line = " ".join(sentences(60))
    ids = [run.vocabulary.start_id, *run.targets(line)]
    (ours,) = run.measure_ids([run.targets(line)], evaluation.log_probabilities)
    expected = reference.log_probabilities(*reference.read_model(tmp_path / "model"), ids)
    np.testing.assert_allclose(ours, expected, atol=1e-3)
