import functools
import json

import jax
import numpy as np
import optax
import pyarrow as pa
import pytest
from pyarrow import parquet
from scipy.special import log_softmax, softmax
from sklearn.preprocessing import normalize

from adv_core import Objective, TrainState, UserError, load_config, load_run, train
from adv_core.cli import main
from adv_core.devices.sharding import Layout
from adv_core.state import ModelState
from adv_core.step import make_dispatch
from adv_docgan import objectives
from adv_docgan.bag_of_words import BagOfWords
from adv_docgan.config import check_config, settings_for
from adv_docgan.data.batches import pair_batch
from adv_docgan.data.collection import Collection, Document
from adv_docgan.data.sources import load_collection
from adv_docgan.joined import encoder_of, outside_share
from adv_docgan.neighbours import nearest_others
from adv_docgan.task import DocumentModelling
from tests.adv_docgan.conftest import labelled_texts, write_csv
from tests.support import assert_close, assert_same_bits, assert_same_run, logged

TEXTS = [text for _, text in labelled_texts(150)]
VECTORS = np.random.default_rng(0).normal(size=(150, 6)).round(3)


def write_vectors(path, vectors, texts=TEXTS):
    rows = [{"text": text, "v": vector} for text, vector in zip(texts, vectors, strict=False)]
    if path.suffix == ".parquet":
        parquet.write_table(pa.Table.from_pylist(rows), path)
    elif path.suffix == ".jsonl":
        path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    else:
        write_csv(path, [("text", "v"), *(row.values() for row in rows)])
    return str(path)


def bags_of(vectors, texts=TEXTS):
    documents = (Document(text, vector=x) for text, x in zip(texts, vectors, strict=True))
    collection = Collection.from_documents(documents, "any", True)
    bag = BagOfWords(tuple(collection.words)).fit(collection, np.arange(len(texts)), 1.0)
    return bag, bag.read(collection)


@pytest.fixture(scope="module")
def joined_config(tiny_documents):
    return lambda path, **keys: tiny_documents(data__path=path, data__vector_column="v", **keys)


@pytest.mark.parametrize(
    ("name", "cell"),
    [
        ("a.jsonl", np.ndarray.tolist),
        ("a.parquet", np.ndarray.tolist),
        ("a.csv", np.ndarray.tolist),
        ("numpy.csv", lambda x: np.array2string(x, max_line_width=20)),
    ],
)
def test_vectors_are_read_as_lists_or_as_text(name, cell, joined_config, tmp_path):
    path = write_vectors(tmp_path / name, [None, *map(cell, VECTORS[1:])])
    vectors = load_collection(joined_config(path).data, None).vectors
    assert_close(vectors, normalize([np.zeros(6), *VECTORS[1:]]))


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ([1, 2], r"a.jsonl:12 has 2 numbers, and that of a.jsonl:1 has 6"),
        *((x, "finite numbers, and a.jsonl:12") for x in ([1e99], "nan", "1 ... 2", [[1]], [None])),
    ],
)
def test_a_bad_vector_is_refused_with_its_line(last, message, joined_config, tmp_path):
    path = write_vectors(tmp_path / "a.jsonl", [*VECTORS[:11].tolist(), last])
    with pytest.raises(UserError, match=message):
        load_collection(joined_config(path).data, None)


def test_vectors_need_their_column_and_the_contrastive_model_alone(joined_config, table):
    with pytest.raises(UserError, match=r"no vectors in data\.vector_column='v'"):
        load_collection(joined_config(str(table)).data, None)
    with pytest.raises(UserError, match="not both"):
        check_config(joined_config("a.csv", model__encoder="a/b"))
    with pytest.raises(UserError, match="need the contrastive model"):
        check_config(joined_config("a.csv", model__kind="autoencoder"))


def test_the_share_is_high_for_vectors_that_fit_the_words_and_falls_with_noise():
    bag, bags = bags_of(VECTORS)
    words = normalize(bag.inputs(bags, "tfidf").toarray())
    noise = normalize(np.random.default_rng(1).normal(size=words.shape))
    mixes = [words, words + 1.5 * noise, noise, np.ones_like(words), [None] * 150]
    exact, noisy, *useless = (outside_share(*bags_of(vectors)) for vectors in mixes)
    assert exact > 0.75 > noisy > 0.1
    assert max(useless) <= 0.01


def test_the_joined_cosine_is_the_mix_of_the_centred_parts(joined_config):
    config = joined_config("a.csv")
    bag, bags = bags_of([*VECTORS[:-1], None], ["", *TEXTS[1:]])
    encoder = encoder_of(config, bag)
    kernel = np.float32(np.random.default_rng(0).normal(size=(len(bag.words), 50)))
    params = {"model": {"encoder": {"kernel": kernel}}}
    params |= encoder.initial(jax.random.key(0), bags, 0.3)
    words, outside = encoder.inputs(bags) @ np.float64(kernel), normalize(VECTORS)
    words, outside = normalize(words - words[1:].mean(0)), normalize(outside - outside[:-1].mean(0))
    words[0] = outside[-1] = 0
    joined = encoder.joined(params, bags)
    assert_close(joined @ joined.T, 0.7 * words @ words.T + 0.3 * outside @ outside.T)
    with pytest.raises(UserError, match=r"have 5 numbers, .* had 6"):
        encoder.joined(params, bags_of(VECTORS[:, :5])[1])


@pytest.mark.parametrize(
    ("devices", "dropout"), [(1, 0.0), pytest.param(8, 1 - 1e-6, marks=pytest.mark.slow)]
)
def test_a_step_of_the_head_follows_its_definition(devices, dropout, use_devices, monkeypatch):
    use_devices(devices)
    monkeypatch.setattr(objectives, "_HEAD_DROPOUT", 0.0)
    random = np.random.default_rng(0)
    joined, neighbours = normalize(random.normal(size=(30, 7))), random.integers(30, size=(30, 4))
    shapes = {"linear": (7, 3), "hidden": (7, 5), "bias": (5,), "output": (5, 3)}
    head, direction = ({k: random.normal(size=x) for k, x in shapes.items()} for _ in range(2))
    batch = pair_batch(13, seed=0, step=0)
    rows, ranks = (batch.rows["draws"] % [30, 4]).T
    pairs = np.stack([joined[rows], joined[neighbours[rows, ranks]]])

    def definition(shift):
        w = {name: x + shift * direction[name] for name, x in head.items()}
        seen = pairs * (np.arange(7) < 3) if dropout else pairs
        codes = seen @ w["linear"] + np.maximum(seen @ w["hidden"] + w["bias"], 0) @ w["output"]
        first, second = (normalize(side - codes.mean(axis=(0, 1))) for side in codes)
        logits, targets = first @ second.T / 0.15, pairs[0] @ pairs[1].T / 0.05
        return -sum(np.sum(softmax(targets, i) * log_softmax(logits, i)) for i in (0, 1)) / 26

    goals = [Objective(functools.partial(objectives.head_loss, dropout), optax.sgd(1.0))]
    params = {"head": jax.tree.map(np.float32, head)}
    state = TrainState.create(jax.random.key(0), params, ModelState(), goals)
    resident = {"joined": np.float32(joined), "neighbours": np.int32(neighbours)}
    state, fetch = make_dispatch(goals, Layout(), 1, resident)(state, [batch])
    assert np.divide(*fetch()[0].metrics["loss"]) == pytest.approx(definition(0), rel=1e-5)
    slope = sum(np.sum((x - state.params["head"][k]) * direction[k]) for k, x in head.items())
    assert slope == pytest.approx((definition(1e-6) - definition(-1e-6)) / 2e-6, rel=2e-3)


def test_neighbours_are_nearly_the_exact_ones_and_the_same_each_time():
    vectors = normalize(np.random.default_rng(0).normal(size=(600, 12)))
    exact = np.argsort(-vectors @ vectors.T)[:, 1:11]
    found = nearest_others(vectors, 10)
    assert np.mean(found == exact) > 0.99
    assert_same_bits(nearest_others(vectors, 10), found)
    assert nearest_others(vectors[:1], 10).tolist() == [[0]]


def test_the_steps_follow_the_collection_unless_the_user_gives_them(table):
    config = load_config("adm")
    assert [settings_for(config, n)["steps"] for n in (10, 32_000, 32_001)] == [1000, 1000, 2000]
    config.data.path, config.steps = str(table), 600
    assert settings_for(config, 10**6)["validate_every"] == 250
    assert DocumentModelling(config, None, None).chosen == ("validate_every",)
    assert (config.steps, config.validate_every) == (600, 250)


@pytest.fixture(scope="module")
def joined_run(joined_config, tmp_path_factory):
    """Each text's words say its topic, and only its vector says whether its row is odd."""
    folder = tmp_path_factory.mktemp("joined")
    vectors = 0.1 * VECTORS + np.eye(6)[np.arange(150) % 2]
    path = write_vectors(folder / "a.jsonl", vectors.tolist())
    return train(joined_config(path, head__encoder_share=0.5), folder / "run")


@pytest.mark.slow
def test_a_run_learns_what_only_the_words_know_and_what_only_the_vectors_know(joined_run, tmp_path):
    run, output = load_run(joined_run.workdir), tmp_path / "x.npy"
    embed = ["embed", f"--workdir={run.workdir}", f"--output={output}"]
    main([*embed, f"--input={run.config.data.path}"])
    vectors = np.load(output)
    assert_close(vectors, run.corpus_vectors)
    nearest = np.argsort(-normalize(vectors) @ normalize(vectors).T)[:, 1:6]
    assert np.mean(nearest % 6 == np.arange(150)[:, None] % 6) > 0.95
    assert run.step == run.config.steps + run.config.head.steps


@pytest.mark.slow
def test_a_text_without_a_vector_is_placed_by_its_words(joined_run, capsys):
    (hit,) = load_run(joined_run.workdir).search("gambit bishop pawn", top=1)
    assert labelled_texts(150)[int(hit["source"].partition(":")[2]) - 1][0] == "chess"
    assert "1 of 1 texts have no vector" in capsys.readouterr().err


@pytest.mark.slow
def test_a_run_resumes_in_either_phase_with_the_same_bits_and_only_on_the_same_vectors(
    joined_run, joined_config, tmp_path
):
    config = joined_config(joined_run.config.data.path, head__encoder_share=0.5)
    for config.max_steps in (33, 333, None):
        train(config, tmp_path / "run")
    assert_same_run(tmp_path / "run", joined_run)
    config.data.path = write_vectors(tmp_path / "a.jsonl", VECTORS.tolist())
    with pytest.raises(UserError, match="not what the run"):
        train(config, tmp_path / "run")


@pytest.mark.slow
def test_the_head_has_the_same_losses_on_eight_devices(joined_run, tmp_path, use_devices):
    use_devices(8)
    runs = joined_run, train(joined_run.config, tmp_path)
    one, eight = ([x["head_loss"] for x in logged(r.workdir) if "head_loss" in x] for r in runs)
    assert eight[:10] == pytest.approx(one[:10], rel=1e-3)
    assert len(one) >= 10
