import json

import jax
import numpy as np
import pytest
import sacrebleu
from safetensors.numpy import save_file

from adv_core import UserError, compare, load_config, load_run, train
from adv_core.cli import main
from adv_core.plan import checked_config, with_settings
from adv_core.state import ModelState
from adv_lm.hub.source import Pretrained
from adv_lm.language.chatting import ChatModel, by_prompt, score_answers
from adv_lm.language.data.chat_corpus import windows_in_memory
from adv_lm.language.evaluation import log_probabilities
from adv_lm.language.model import LanguageModel
from adv_lm.language.objective import TrainingLoss
from adv_lm.language.task import LanguageModelling
from adv_lm.lstm.body import LSTM
from adv_lm.tokenizers.byte_pairs import BytePairs
from tests.adv_lm import reference as formulas
from tests.adv_lm.gpt import reference as gpt2
from tests.adv_lm.llama import reference as llama
from tests.support import assert_same_run, logged, sentences

COLOURS = {"sky": "blue", "leaf": "green", "rose": "red"}
RECORDS = [
    {"prompt": f"{n} {thing}", "response": colour}
    for n in range(60)
    for thing, colour in COLOURS.items()
]


def chat(*texts):
    roles = ["user", "assistant"] * len(texts)
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


CHATS = [chat(*(x[: 3 + 2 * n] for x in sentences(2 + n % 2 * 2, seed=n))) for n in range(6)]


@pytest.mark.parametrize("kind", ["mistral", "gpt2"])
def test_packed_chats_have_the_loss_of_each_ones_answers_alone(kind, tmp_path):
    if kind == "gpt2":
        folder = gpt2.write_model(tmp_path / "model", n_positions=128)
        save_file(gpt2.random_tensors(300, 8, 2, 128), folder / "model.safetensors")
    else:
        folder = llama.write_model(tmp_path / "model", kind, max_position_embeddings=128)
    pretrained = Pretrained(str(folder))
    config = with_settings(load_config("gpt2"), pretrained.settings() | {"window.length": 128})
    tokenizer = pretrained.tokenizer().for_corpus(has_records=True)
    model = LanguageModel.from_config(config, len(tokenizer), tokenizer.record_start)
    chat_model = ChatModel.of(model, tokenizer, None, None)
    params = jax.tree.map(np.float32, pretrained.params(config.model.layers, 128))

    expected, reference = [], gpt2 if kind == "gpt2" else llama
    for ids, is_answer in chat_model.template.encode(CHATS):
        log_p = reference.log_probabilities(*reference.read_model(folder), ids.tolist())
        expected.append(log_p[is_answer[1:]].sum())
    log_ps = chat_model.measure(params, CHATS, log_probabilities)
    assert [log_p.sum() for log_p in log_ps] == pytest.approx(expected, rel=1e-5)

    windows = windows_in_memory(CHATS, chat_model.template, model.max_length)
    batch = chat_model.batches(windows, config).batch_at(0)
    rows, steps = batch.rows["inputs"].shape
    assert rows < len(CHATS)
    assert (batch.rows["segments"][:, :3] == 0).all()
    assert batch.rows["scored"].shape[1] < steps / 2
    loss = jax.jit(TrainingLoss(chat_model.model))
    total, aux = loss(
        params, ModelState(), batch._replace(row_ids=np.arange(rows)), jax.random.key(0)
    )
    assert total == pytest.approx(-sum(expected), rel=1e-5)
    assert aux.count == sum(map(len, log_ps))


def test_an_lstm_reads_each_chat_from_its_initial_state_in_rows_of_several_lengths():
    tokenizer = BytePairs.fit(sentences(50), 280).for_corpus(has_records=True)
    model = LanguageModel(LSTM, len(tokenizer), 4, (4,))
    params = jax.tree.map(lambda x: 5 * x, jax.jit(model.initial_params)(jax.random.key(0)))
    chat_model, wide, total = (
        ChatModel.of(model, tokenizer, None, None),
        formulas.float64(params),
        0,
    )
    for ids, is_answer in chat_model.template.encode(CHATS):
        hidden = formulas.lstm_layer(
            wide["layer_0"], wide["embedding"][ids[None, :-1]], *np.zeros((2, 1, 4))
        )
        total += formulas.cross_entropy(hidden[0], wide["embedding"], ids[1:], 0, 0)[
            is_answer[1:]
        ].sum()

    batches = chat_model.batches(windows_in_memory(CHATS, chat_model.template, None), configured())
    score, _ = chat_model.evaluate(params, list(batches.windows()))
    assert batches.variable
    assert score.loss * score.tokens == pytest.approx(total, rel=1e-5)


def test_records_with_one_prompt_are_each_others_references():
    references = [["a b c d e", "a b c d f"], ["g h i j"], ["k l m n o", "p", "q r"]]
    chats = [chat(str(n), text) for n, own in enumerate(references) for text in own]
    texts = [" a b c d f\n", "g h i x", "k l m n"]
    examples = by_prompt(chats[::2] + chats[1::2])
    assert [sorted(example["references"]) for example in examples] == references
    scores = score_answers([one | {"text": x} for one, x in zip(examples, texts, strict=True)])
    streams = [["a b c d e", "g h i j", "k l m n o"], ["a b c d f", None, "p"], [None, None, "q r"]]
    assert scores["exact_match"] == pytest.approx(1 / 3)
    assert scores["bleu"] == pytest.approx(sacrebleu.corpus_bleu(texts, streams).score)
    assert scores["chrf"] == pytest.approx(sacrebleu.corpus_chrf(texts, streams).score)


def configured(name="lm", **keys):
    config = load_config(f"{name}:tiny")
    config.update_from_flattened_dict({"epochs": 6, "window.length": 32, "log_every": 10} | keys)
    return config


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    keys = {"optimizer.learning_rate": 0.005, "model.embedding_size": 32, "batch_size": 4}
    config = configured("gpt", **keys, **{"evaluation.generate": True, "epochs": 10})
    return train(config, tmp_path_factory.mktemp("chats"), data=RECORDS)


def test_a_model_learns_the_answers_and_not_the_prompts(run):
    assert run.results["test_exact_match"] == run.results["valid_exact_match"] == 1
    assert run.results["valid_perplexity"] < 1.2  # the numbers in the prompts cannot be predicted
    assert run.generate("77 leaf", temperature=0) == "green"
    right, wrong = run.score([{"prompt": "5 sky", "response": x} for x in ("blue", "red")])
    assert right["log_prob"] > -0.5 > wrong["log_prob"]
    scores = run.score(list(run.dataset.chats("valid")))
    mean = sum(x["log_prob"] for x in scores) / sum(x["tokens"] for x in scores)
    assert np.exp(-mean) == pytest.approx(run.results["valid_perplexity"], rel=1e-5)
    saved = (run.workdir / "evaluation" / "test.answers.jsonl").read_text().splitlines()
    assert all(x["references"] == [x["text"]] for x in map(json.loads, saved))
    assert len(saved) == 9


@pytest.mark.parametrize("column", ["text", "note"])
def test_a_named_text_column_is_scored_in_place_of_a_tables_chats(run, column, tmp_path, capsys):
    record = {"prompt": "5 sky", "response": "blue", column: "red rose"}
    (tmp_path / "in.jsonl").write_text(json.dumps(record) + "\n")
    command = ["score", f"--workdir={run.workdir}", f"--input={tmp_path / 'in.jsonl'}"]
    main(command)
    main([*command, f"--config.data.text_column={column}"])
    printed = list(map(json.loads, capsys.readouterr().out.splitlines()))
    assert printed == run.score([record]) + run.score("red rose")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("lines.txt", "3 rose\n4 sky\n"),
        ("table.csv", "prompt,response\n3 rose,pink\n4 sky,\n"),
        (
            "chats.jsonl",
            "".join(json.dumps({"messages": chat(x)}) + "\n" for x in ("3 rose", "4 sky")),
        ),
    ],
    ids=["txt", "csv", "jsonl"],
)
def test_generate_answers_a_file_with_the_answers_alone(run, name, content, tmp_path, capsys):
    (tmp_path / name).write_text(content)
    main(["generate", f"--workdir={run.workdir}", f"--input={tmp_path / name}", "--temperature=0"])
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert lines == [{"text": "red", "finished": True}, {"text": "blue", "finished": True}]


def test_an_answer_that_is_cut_short_says_so(run, capsys):
    (answer,) = run.generate(texts=["3 rose"], length=1, temperature=0)
    assert answer == {"text": "red", "finished": False}
    assert "cut 1 of 1 answers short" in capsys.readouterr().err


def test_what_needs_a_text_or_a_chat_refuses_the_other(run, trained):
    with pytest.raises(UserError, match="for text, not for chats"):
        run.evaluate(dynamic=True)
    with pytest.raises(UserError, match="Record 2 has no answer"):
        run.score([RECORDS[0], {"prompt": "5 sky"}])
    with pytest.raises(UserError, match="needs prompts with answers"):
        trained.evaluate(generate=True)
    assert trained.generate(texts=[{"prompt": "our"}]) == trained.generate(texts=["our"])
    assert len(run.hidden(RECORDS[0])) == len(run.targets(RECORDS[0])) == 2
    with pytest.raises(UserError, match="Chats need a model that has subwords"):
        trained.score(RECORDS[0])


def test_a_long_chat_is_reported_and_keeps_its_answer(tmp_path):
    records = [*RECORDS, *({"prompt": f"{n}~" * 90, "response": "¤"} for n in range(3))]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    config = configured(
        "gpt", **{"data.path": str(tmp_path / "a.jsonl"), "data.tokenizer": "bytes"}
    )
    config.window.length = 40
    task = LanguageModelling(checked_config(config), None, None)
    assert "3 of 183 chats have over 40 tokens" in task.summary
    trained_on = sum(x[1]["content"] == "¤" for x in task.dataset.chats("train"))
    assert task._target_counts()[task.tokenizer.spellings.index(b"\xa4")] == trained_on > 0


@pytest.mark.slow
def test_a_transformer_resumes_exactly_on_any_devices_and_exports_its_template(
    tmp_path, use_devices
):
    records = [*RECORDS, {"prompt": "sky " * 40, "response": "blue"}]
    keys = {"model.body": "llama", "adversary.input_epsilon": 0.1, "batch_size": 3, "epochs": 2}
    whole = train(configured("gpt", **keys), tmp_path / "whole", data=records)
    for steps in (7, None):
        train(configured("gpt", **keys, max_steps=steps), tmp_path / "parts", data=records)
    assert_same_run(tmp_path / "parts", whole)
    use_devices(8)
    spread = train(configured("gpt", **keys, max_steps=10), tmp_path / "eight", data=records)
    assert logged(spread.workdir)[0] == pytest.approx(logged(whole.workdir)[0], rel=1e-3)

    whole.export(tmp_path / "model", format="transformers")
    settings = json.loads((tmp_path / "model" / "tokenizer_config.json").read_bytes())
    assert settings["chat_template"] == load_run(whole.workdir).chat_model.template.source


@pytest.mark.slow
def test_a_comparison_can_be_on_the_answers_and_has_a_report(run, tmp_path, capsys):
    config = configured(**{"data.path": run.config.data.path, "epochs": 1})
    assert "valid_chrf" not in str(compare(config, tmp_path, seeds=2))
    flags = ["--config=lm:tiny", f"--config.data.path={config.data.path}", "--config.epochs=1"]
    flags += ["--config.window.length=32", "--config.log_every=10", f"--workdir={tmp_path}"]
    main(["compare", *flags, "--seeds=2", "--metric=chrf"])
    assert "validation chrF" in capsys.readouterr().out.splitlines()[0]
    main(["report", f"--workdir={tmp_path}"])
    assert "The first validation prompts" in (tmp_path / "report.html").read_text("utf-8")
