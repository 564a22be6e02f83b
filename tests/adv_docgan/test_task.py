import json
import shutil

import numpy as np
import pytest
from scipy import sparse
from sklearn.preprocessing import normalize

from adv_core import UserError, load_config, load_run, train
from adv_core.cli import main
from adv_docgan import plots
from adv_docgan.bag_of_words import Bags
from adv_docgan.data import batches
from adv_docgan.data.collection import Document
from adv_docgan.evaluation import half_match
from adv_docgan.task import DocumentModelling
from tests.adv_docgan.conftest import FILLER, TOPICS, labelled_texts, write_csv
from tests.support import assert_close, assert_same_bits, logged

CONFIGS = ["adm", "news20_adm", "news20_adm_ae", "news20_dae", "news20_best"]
CONFIGS += ["news20_docnade", "news20_docnade_tree"]


def losses(run):
    return [value for line in logged(run.workdir) for key, value in line.items() if "loss" in key]


@pytest.mark.parametrize("variant", ["", "tiny", "autoencoder", "paper", "paper,tiny"])
@pytest.mark.parametrize("name", CONFIGS)
def test_every_variant_is_valid(name, variant):
    DocumentModelling.check_config(config := load_config(f"{name}:{variant}"))
    assert "paper" not in variant or config.model == load_config("news20_adm").model


@pytest.mark.parametrize("name", ["adm:", "adm:tiny", "news20_best:", "news20_best:tiny"])
@pytest.mark.parametrize("own", [{}, {"steps": 7, "data.idf_power": 1.0, "data.path": "a.csv"}])
def test_the_generator_is_compared_on_the_autoencoders_recipe_and_the_users_own_keys(name, own):
    config, expected = load_config(name), load_config(f"{name},autoencoder")
    config.update_from_flattened_dict(own)
    expected.update_from_flattened_dict(own)
    config.update_from_flattened_dict(DocumentModelling.adversary_settings(config))
    assert config.to_dict() == expected.to_dict()
    assert DocumentModelling.adversary_settings(expected) == {}


def test_a_run_learns_the_topics_and_writes_its_figures(documents_run):
    results = documents_run.results
    assert results["documents"] == {"train": 108, "valid": 12, "test": 30}
    assert list(results["test_precision"]) == [
        "0.0001",
        "0.0002",
        "0.0005",
        "0.002",
        "0.01",
        "0.05",
        "0.2",
    ]
    assert results["test_precision"]["0.05"] > 0.9
    assert documents_run.evaluate()["precision"] == results["test_precision"]
    for name in ("precision_recall.png", "map.png"):
        assert (documents_run.workdir / name).read_bytes().startswith(b"\x89PNG")
    lines = (documents_run.workdir / "topics.txt").read_text().splitlines()
    assert [int(line.split()[0]) for line in lines] == [x["unit"] for x in documents_run.topics()]


def test_vectors_are_the_flax_models_code_centred_and_rotated(documents_run):
    run, texts = documents_run, ["gale frost frost", "gambits"]
    inputs = run.encoder.inputs(run.encoder.read(texts)).toarray()
    codes = run.model.apply({"params": run.params["model"]}, np.arange(inputs.shape[1]), inputs)
    assert_close(run.embed(texts), codes @ run.axes.rotation - run.index.origin)
    assert_close(run.axes.rotation @ run.axes.rotation.T, np.eye(50))
    assert np.abs(run.corpus_vectors[run.corpus.rows["train"]].mean(axis=0)).max() < 1e-5


def test_the_largest_topics_are_those_that_made_the_texts(documents_run):
    topics = documents_run.topics(top=5)
    shares = [topic["share"] for topic in topics]
    assert sum(shares) == pytest.approx(1, abs=1e-4)
    assert shares == sorted(shares, reverse=True)
    for topic in topics[:2]:
        (label,) = {document["label"] for document in topic["documents"]}
        assert set(topic["words"]) <= set(TOPICS[label])
    assert {word for topic in topics for word in topic["words"]} <= {"and", *FILLER}.union(
        *TOPICS.values()
    )


def test_a_misspelt_query_is_found_by_its_ngrams(documents_run):
    assert [hit["label"] for hit in documents_run.search("stalemates and gambitt", 3)] == [
        "chess"
    ] * 3


def test_an_exported_word_points_where_a_document_of_that_word_does(documents_run, tmp_path):
    documents_run.export(tmp_path / "words.txt")
    lines = [line.split() for line in (tmp_path / "words.txt").read_text("utf-8").splitlines()[1:]]
    exported = normalize(np.float32([line[1:] for line in lines]))
    codes = documents_run.embed([line[0] for line in lines]) + documents_run.index.origin
    assert_close(exported, normalize(codes), 1e-4)


@pytest.mark.parametrize("name", ["adam", "sgd"])
def test_decay_takes_rate_times_decay_of_each_weight_and_spares_the_generator(name, tiny_documents):
    weights, gradients = {"w": np.float32([1, -2])}, {"w": np.float32([3, 4])}

    def updates(decay):
        config, phases = tiny_documents("news20_adm"), []
        config.optimizer.update(name=name, learning_rate=1e-3, weight_decay=decay)
        DocumentModelling(config, None, None).recipe(phases.append)
        optimizers = {player.moves: player.optimizer for player in phases[0].objectives}
        return {
            moved: optimizer.update(gradients, optimizer.init(weights), weights)[0]["w"]
            for (moved,), optimizer in optimizers.items()
        }

    plain, decayed = updates(0.0), updates(100.0)
    assert_close(decayed["model"], plain["model"] - 0.1 * weights["w"])
    assert_same_bits(decayed["generator"], plain["generator"])


def test_baselines_are_scored_beside_the_model(documents_run):
    figures = documents_run.evaluate(baselines=True)
    assert min(figures[f"{name}_precision"]["0.05"] for name in ("tfidf", "lsa")) > 0.9
    given = [Document("hive swarm", "bees"), Document("rook pawn", "bees")]
    figures = documents_run.evaluate(given, baselines=True)
    assert [figures[f"{name}precision"]["0.0001"] for name in ("", "tfidf_", "lsa_")] == [0.5] * 3


def test_a_moved_run_embeds_searches_and_lists_topics_with_no_corpus(
    documents_run, tmp_path, capsys, empty_cache
):
    workdir = shutil.copytree(documents_run.workdir, tmp_path / "moved")
    saved = json.loads((workdir / "config.json").read_text())
    saved["data"]["path"] = "gone.csv"
    (workdir / "config.json").write_text(json.dumps(saved))

    def say(*arguments):
        main([*arguments, f"--workdir={workdir}"])
        return [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    path = write_csv(tmp_path / "new.csv", [("body", "label"), ("hive\nswarm", "bees"), ("", "x")])
    flags = f"--input={path}", "--config.data.text_column=body"
    assert say("embed", *flags, f"--output={tmp_path}/x.npy")[0]["without_known_words"] == 1
    assert_same_bits(np.load(tmp_path / "x.npy"), documents_run.embed(["hive swarm", ""]))
    assert (tmp_path / "x.ids.txt").read_text() == "new.csv:2\nnew.csv:4\n"
    assert say("evaluate", *flags)[0]["precision"]["0.0001"] == 0.5

    hits = say("search", "--query=Gambit, PAWN and rook", "--top=3")
    assert [hit["label"] for hit in hits] == ["chess"] * 3
    assert hits == [hit | {"text": None} for hit in documents_run.search("gambit pawn and rook", 3)]
    for moved, topic in zip(say("topics"), documents_run.topics(), strict=True):
        documents = [document | {"text": None} for document in topic["documents"]]
        assert moved == topic | {"coherence": None, "documents": documents}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["generate"], "has no command generate"),
        (["evaluate", "--dynamic"], "has no flag --dynamic"),
        (["search", "--query=unheard"], "No word of the query"),
    ],
)
def test_what_a_document_run_cannot_do_is_refused(arguments, message, documents_run, capsys):
    with pytest.raises(SystemExit, match="2"):
        main([*arguments, f"--workdir={documents_run.workdir}"])
    assert message in capsys.readouterr().err


def test_without_labels_it_selects_by_half_match_and_reports_no_precision(tiny_documents, tmp_path):
    run = train(tiny_documents(data__label_column="", steps=60, validate_every=20), tmp_path)
    best = max(line.get("valid_half_match", 0) for line in logged(tmp_path))
    assert run.results["valid_half_match"] == pytest.approx(best)
    assert not any("precision" in key for key in (*run.results, *run.evaluate()))
    assert set(run.search("nectar hive")[0]["text"].split()) & set(TOPICS["bees"])


@pytest.mark.parametrize(
    ("name", "negatives"),
    [
        ("news20_adm", "generator"),
        ("news20_docnade", "none"),
        ("news20_docnade_tree", "none"),
        ("adm", "none"),
        ("adm", "random"),
        ("adm", "shuffled"),
    ],
)
@pytest.mark.slow
def test_eight_devices_give_the_losses_of_one(
    name, negatives, tiny_documents, tmp_path, use_devices
):
    config = tiny_documents(name, max_steps=10, adversary__negatives=negatives)
    expected = losses(train(config, tmp_path / "one"))
    use_devices(8)
    assert len(expected) >= 10
    assert losses(train(config, tmp_path / "eight")) == pytest.approx(expected, rel=1e-5)


def test_bags_sent_from_the_host_train_like_resident_ones(tiny_documents, tmp_path, monkeypatch):
    config = tiny_documents(max_steps=60, model__kind="autoencoder", data__ngram_size=0)
    resident = train(config, tmp_path / "resident")
    monkeypatch.setattr(batches, "_MAX_RESIDENT_BYTES", 0)
    assert losses(train(config, tmp_path / "sent")) == pytest.approx(losses(resident), rel=1e-5)

    topic = resident.topics()[0]
    strengths = np.abs(resident.params["model"]["encoder"]["kernel"][:, topic["unit"]])
    assert topic["words"][0] == resident.vocabulary[int(strengths.argmax())]


def test_the_contrastive_model_resumes_with_the_same_bits_and_keeps_its_batch_whole(
    documents_run, tiny_documents, tmp_path
):
    train(tiny_documents(max_steps=33, micro_batch_size=4), tmp_path)
    run = train(tiny_documents(), tmp_path)
    assert_same_bits(run.params, documents_run.params)
    assert run.topics() == documents_run.topics()


def test_init_from_brings_the_kind_of_model_that_its_run_has(
    documents_run, tiny_documents, tmp_path
):
    parent = train(
        tiny_documents(max_steps=1, adversary__negatives="shuffled"), tmp_path / "parent"
    )
    child = train(tiny_documents(max_steps=0, init_from=str(parent.workdir)), tmp_path / "child")
    assert_same_bits(child.params, parent.params)
    keys = {"init_from": str(documents_run.workdir), "adversary__negatives": "shuffled"}
    with pytest.raises(UserError, match="contrastive has no adversary"):
        train(tiny_documents(**keys), tmp_path / "refused")


@pytest.mark.slow
def test_the_gan_resumes_with_the_same_bits_from_the_middle_of_a_dispatch(tiny_documents, tmp_path):
    unbroken = train(tiny_documents("news20_adm", steps=120), tmp_path / "unbroken")
    train(tiny_documents("news20_adm", steps=120, max_steps=33), tmp_path / "resumed")
    train(tiny_documents("news20_adm", steps=120), tmp_path / "resumed")
    assert logged(tmp_path / "resumed") == logged(unbroken.workdir)
    assert_same_bits(load_run(tmp_path / "resumed").params, unbroken.params)


def test_patience_stops_a_run_so_many_checks_after_its_best(tiny_documents, tmp_path):
    results = train(tiny_documents(steps=5000, validate_every=20, patience=3), tmp_path).results
    assert results["step"] == results["selected_step"] + 3 * 20 < 5000


def test_the_adversary_refuses_micro_batches(tiny_documents, tmp_path):
    with pytest.raises(UserError, match="micro_batch_size"):
        train(tiny_documents("news20_adm", micro_batch_size=4), tmp_path / "run")


def test_labels_are_drawn_as_typed(monkeypatch):
    drawn, draw = [], plots.image_of
    monkeypatch.setattr(plots, "image_of", lambda f, about: drawn.append(f) or draw(f, about))
    labels = [r"$1 or $\2", "<b>x</b>", "_hidden"]
    # As a formula, the first would raise.
    plots.label_map(np.random.default_rng(0).normal(size=(12, 2)), labels * 4)
    assert [text.get_text() for text in drawn[0].legends[0].get_texts()] == labels

    many = [f"L{number:02}" for number in range(30)]
    plots.label_map(np.random.default_rng(0).normal(size=(30, 2)), many)
    assert drawn[1].legends[0].get_texts()[-1].get_text() == "30.\N{NO-BREAK SPACE}L29"
    assert len(drawn[1].axes[0].texts) == 30


def test_the_overlap_of_given_splits_is_reported_and_left_as_it_is(tiny_documents, tmp_path):
    rows = labelled_texts(60)
    for name, own in {"train": rows[:40], "valid": rows[40:50], "test": rows[37:]}.items():
        write_csv(tmp_path / f"{name}.csv", [("label", "text"), *own])
    task = DocumentModelling(tiny_documents(**{"data.path": str(tmp_path)}), None, None)
    assert task.summary.startswith("40 training, 10 validation and 23 test documents")
    assert "Overlap: 3 of the 23 test documents (13.0%)" in task.summary


def test_half_match_ranks_a_half_among_at_most_a_thousand():
    counts = sparse.csr_array(np.ones((5000, 2), np.int32))
    score = half_match(Bags(counts, None), lambda halves: np.ones((len(halves), 2)))
    assert score == pytest.approx(1 / 1000)  # all tie, and a tie counts against the match
