"""Every feature on a GPU, against the CPU. Where there is no GPU, a stand-in plays one."""

import contextlib
import pickle
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_array_equal

import vadfast
from benchmarks.gpu_stages import TRITON_KERNELS
from tests.conftest import GPU, device_for
from tests.tables import correlated, hide, rmse
from vadfast.data.schema import Schema
from vadfast.data.subsample import Sampler
from vadfast.kernels.backends import select
from vadfast.kernels.latents import Latents
from vadfast.kernels.philox import Stream
from vadfast.kernels.selfcheck.ops import check_against_reference
from vadfast.sources import training_data
from vadfast.sources.inputs import open_source
from vadfast.structure.torch_imputer import TorchImputer
from vadfast.training import shards, trainer

TRUTH = correlated(rows=96, columns=4, noise=0.3)
TRUTH[:, 0] = TRUTH[:, 0].clip(min=0)  # a point mass
TRUTH[:, 3] = np.digitize(TRUTH[:, 3], [-0.5, 0.5])
X = hide(TRUTH)
SMALL = {"epochs": 2, "latent_dim": 2, "effort": "fast", "batch_size": 48, "kinds": {3: "category"}}
MLP = SMALL | {"hidden": (8,)}


def a_gpu(launched=None):
    device = device_for("triton")
    if GPU:
        return contextlib.nullcontext(device)
    from tests.stand_in_gpu import stand_in_gpu

    return stand_in_gpu(launched)


def assert_as_on_the_cpu(job):
    """`job(device)` gives arrays or tensors by name, which must also repeat bit for bit.

    A card rounds differently, and that can tip a choice such as a class or a bank entry in a few cells.
    """
    wanted = job(torch.device("cpu"))
    with a_gpu() as gpu:
        results = job(gpu)
        for name, result in results.items():
            assert type(result) is type(wanted[name]), name
            assert not torch.is_tensor(result) or result.device == gpu, name
        results = {name: on_host(result) for name, result in results.items()}
        for name, again in job(gpu).items() if GPU else ():
            assert_array_equal(on_host(again), results[name], err_msg=name)
    for name, result in results.items():
        assert result.shape == wanted[name].shape, name
        assert np.isfinite(result).all(), name
        close = np.isclose(result, on_host(wanted[name]), rtol=0.02, atol=0.02)
        assert close.mean() >= 0.9, name


def on_host(result):
    return result.cpu().numpy() if torch.is_tensor(result) else result


def answers(model, x, mask=None):
    return {
        "impute": model.impute(x, mask),
        "reconstruct": model.reconstruct(x, mask),
        "draw": model.draw(x, mask, n=2)[1],
        "infer": model.infer(x, mask, steps=2).mean,
        "log_likelihood": model.log_likelihood(x, mask),
        "sample": model.sample(20),
    }


def own_module(inputs, outputs):
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Linear(inputs, 8), torch.nn.Tanh(), torch.nn.Linear(8, outputs))


MODELS = {
    "default": MLP | {"bounds": {1: (-2, 2)}},
    "paper": MLP | {"preset": "paper"},
    "encoder": MLP | {"inference": "encoder", "members": 1, "scale": "shared"},
    "metropolis": MLP | {"inference": "metropolis", "members": 1},
    "own decoder": SMALL | {"decoder": own_module(2, 4), "kinds": None},
}


@pytest.mark.parametrize(
    ("kind", "container"),  # with an array, the rows and the model are on different devices
    [("default", "tensor"), ("paper", "tensor"), *((kind, "array") for kind in MODELS if kind != "paper")],
)
def test_a_model(kind, container):
    options = MODELS[kind]

    def job(device):
        x = torch.tensor(X, device=device) if container == "tensor" else X
        model = vadfast.fit(x, x == x, device="auto" if container == "tensor" else device, **options)
        return answers(model, x[:20]) | {"posteriors": model.posteriors.std}

    assert_as_on_the_cpu(job)


def test_rules_groups_time_and_a_shift():
    group, wave = np.divmod(np.arange(len(X)), 4)
    level = 2 * np.random.default_rng(0).normal(size=len(X))[group]
    parts = np.column_stack([X[:, 1] + level, X[:, 2]])
    table = np.column_stack([group, wave, parts, TRUTH[:, 1] + level + TRUTH[:, 2]])

    def job(device):
        x = torch.tensor(table, device=device)
        model = vadfast.fit(x, groups=0, time=1, derived={4: "x2 + x3"}, **MLP | {"kinds": None})
        return {"impute": model.impute(x), "draw": model.draw(x, n=1, shift={2: 1})[0]}

    assert_as_on_the_cpu(job)


@pytest.mark.parametrize(("columns", "rows"), [(2, 1 << 18), (64, 1 << 17)])
def test_chunks_are_sized_for_the_models_device_and_not_the_tables(columns, rows):
    table, schema = np.broadcast_to(0.0, (1 << 20, columns)), Schema.of_numbers(columns)
    chunk, _ = next(open_source(table).read_as(schema).chunks(worker=torch.device("cuda", 0)))
    assert chunk == slice(0, rows)


@pytest.mark.parametrize(
    ("columns", "on_host", "rows"), [(2, False, 1 << 19), (40, False, 419_430), (2, True, 1 << 18)]
)
def test_a_large_chunk_grows_with_the_card_unless_it_stays_on_the_host(columns, on_host, rows, monkeypatch):
    monkeypatch.setattr("vadfast.structure.torch_imputer.memory_of", lambda device: 8 << 30)
    ensemble = mock.Mock(device=torch.device("cuda", 0), schema=Schema.of_numbers(columns))
    imputer = mock.Mock(_ensemble=ensemble, schema=ensemble.schema)
    assert TorchImputer.chunk_rows(imputer, 1, on_host) == rows


def test_a_chunk_shrinks_for_a_category_of_many_classes(monkeypatch):
    monkeypatch.setattr("vadfast.structure.torch_imputer.memory_of", lambda device: 8 << 30)
    schema = mock.Mock(modelled=range(21), numeric=range(20), classes=(3000,))
    imputer = mock.Mock(_ensemble=mock.Mock(device=torch.device("cuda", 0)), schema=schema)
    # The expectations, the queries and the members' answers take about 32 bytes for each class.
    assert 10_000 < TorchImputer.chunk_rows(imputer, 20, False) < (2 << 30) / (32 * 3000)


def test_members_take_turns_on_their_own_streams_and_end_as_they_do_on_one(monkeypatch):
    streams, run_epoch, options = [], trainer.Trainer.run_epoch, MLP | {"preset": "paper", "members": 2}

    def watched(*arguments):
        streams.append(torch.cuda.current_stream())
        run_epoch(*arguments)

    monkeypatch.setattr(trainer.Trainer, "run_epoch", watched)
    with a_gpu() as gpu:
        apart = vadfast.fit(X, device=gpu, **options).posteriors.mean
        first, second, *later = streams
        assert later == [first, second]
        assert len({first, second, torch.cuda.current_stream()}) == 3
        monkeypatch.setattr("vadfast.kernels.gpu.streams._stream", lambda *_: torch.cuda.current_stream())
        assert_array_equal(vadfast.fit(X, device=gpu, **options).posteriors.mean, apart)


@pytest.mark.parametrize(
    ("options", "size"),
    [({}, 256), ({"device": "cpu"}, 32), ({"batch_size": 32}, 32), ({"preset": "paper"}, 32)],
    ids=["default", "cpu", "given", "paper"],
)
def test_only_a_default_batch_on_a_card_grows(options, size, monkeypatch):
    def stop(run, *_):
        raise LookupError(run.settings.batch_size, run.trainers[0].batches)

    monkeypatch.setattr("vadfast.kernels.gpu.batches.LEAST_ROWS", 300)
    monkeypatch.setattr("vadfast.kernels.gpu.batches.LEAST_STEPS", 2)
    monkeypatch.setattr("vadfast.fitting.finalise", stop)
    with a_gpu() as gpu, pytest.raises(LookupError) as stopped:
        vadfast.fit(correlated(rows=300), **{"device": gpu, "epochs": 2, "hidden": (4,)} | options)
    assert stopped.value.args == (size, -(-300 // size))


def test_a_model_that_stops_by_itself():
    with a_gpu() as gpu:
        truth = correlated(rows=200)
        model = vadfast.fit(hide(truth), effort="fast", hidden=(8,), members=1, device=gpu)
        assert rmse(model.impute(hide(truth)), truth, hide(truth)) < 0.3


def test_a_model_and_rows_on_different_devices():
    def job(device):
        x, mask = torch.tensor(np.nan_to_num(X), device=device), torch.tensor(~np.isnan(X), device=device)
        on_cpu = vadfast.fit(x, mask.cpu().numpy(), device="cpu", **MLP)
        there = vadfast.fit(np.ma.masked_invalid(X), mask, device=device, **MLP)
        results = answers(on_cpu, x[:20], mask[:20].float())
        del results["sample"]  # comes on the model's device
        return results | {"host rows": there.impute(x.cpu(), mask).numpy()}

    assert_as_on_the_cpu(job)


def test_chains():
    def job(device):
        x = torch.tensor(X[:3], device=device)
        model = vadfast.fit(X, device=device, **MLP | {"members": 1})
        posterior = model.infer(x, method="metropolis", draws=100, components=2)
        assert all(each.device == device for each in vars(posterior).values())
        return {"mean": posterior.mean}

    assert_as_on_the_cpu(job)


def test_a_frame_with_a_dependency_and_its_report():
    frame = pd.DataFrame(X, columns=[*"abcd"])
    frame["d"] = frame["d"].astype("category")
    frame["label"] = pd.Series(hide(TRUTH, seed=2)[:, 3]).map({0: "low", 1: "middle", 2: "high"})
    frame["count"] = pd.array(hide(TRUTH, seed=3)[:, 1].round(), "Int64")

    def job(device):
        model = vadfast.fit(frame, device=device, **MLP | {"kinds": None})
        assert model.rules
        assert "<svg" in model.report(frame)._repr_html_().replace("&lt;", "<")
        tables = {"impute": model.impute(frame), "draw": model.draw(frame, n=1)[0], "sample": model.sample(9)}
        return {name: table.drop(columns="label").to_numpy(float) for name, table in tables.items()}

    assert_as_on_the_cpu(job)


def test_a_saved_model_moves_between_devices(tmp_path):
    def job(device):
        model = vadfast.fit(torch.tensor(X, device=device), **MLP)
        model.save(tmp_path / "model")
        model.impute(torch.tensor(X[:20], device=device), out=tmp_path / "filled.npy")
        return {
            "there": vadfast.load(tmp_path / "model", device=device).impute(X[:20]),
            "on the CPU": vadfast.load(tmp_path / "model").impute(X[:20]),
            "pickled": pickle.loads(pickle.dumps(model)).impute(X[:20]),
            "written": np.load(tmp_path / "filled.npy"),
            "carried on": model.partial_fit(X[:30]).impute(X[:20]),
        }

    assert_as_on_the_cpu(job)


def test_a_checkpoint_resumes(tmp_path, monkeypatch):
    with a_gpu() as gpu:
        unbroken, run_epoch = vadfast.fit(X, device=gpu, **MLP), trainer.Trainer.run_epoch

        def first_only(self, *args):
            if self.rows_done:
                raise KeyboardInterrupt
            run_epoch(self, *args)

        monkeypatch.setattr("vadfast.training.checkpoint._WORK_PER_SAVE", 0)
        monkeypatch.setattr(trainer.Trainer, "run_epoch", first_only)
        with pytest.raises(KeyboardInterrupt):
            vadfast.fit(X, device=gpu, checkpoint=tmp_path / "checkpoint", **MLP)
        epochs = []
        monkeypatch.setattr(trainer.Trainer, "run_epoch", lambda *args: epochs.append(run_epoch(*args)))
        resumed = vadfast.fit(X, device=gpu, checkpoint=tmp_path / "checkpoint", **MLP)
        assert len(epochs) == 2  # the second, of two members
        assert_array_equal(resumed.impute(X), unbroken.impute(X))


@pytest.mark.parametrize(("home", "container"), [("card", "array"), ("host", "tensor")])
def test_shards(home, container, monkeypatch):
    monkeypatch.setattr(training_data, "most_rows", lambda columns: 40)
    monkeypatch.setattr(shards, "_SHARD_BYTES", 2000)
    monkeypatch.setattr(shards, "_LEAST_BATCHES", 1)
    if home == "host":
        monkeypatch.setattr(shards, "is_roomy", lambda nbytes, device: str(device) == "cpu")

    def job(device):
        x = torch.tensor(X, device=device) if container == "tensor" else X
        model = vadfast.fit(x, x == x, device=device, **MLP | {"batch_size": 16})
        return {"posteriors": model.posteriors.mean, "impute": model.impute(x[:20])}

    assert_as_on_the_cpu(job)


def test_a_subsample_has_the_hosts_rows_and_leaves_the_values_on_the_card(monkeypatch):
    random, kinds = np.random.default_rng(0), [None] * 6 + ["category", "passthrough"]
    x = hide(random.integers(-20, 20, (7000, 8)).astype(float))  # with ties at both ends
    x[:, 0] = hide(random.normal(size=7000))
    x[[100, 2500, 2600, 5000], 1] = 2.0**-260, 0.5, -20.5, 0.25  # the first is how SAS files hold a zero
    x[:, 2], x[:, 3], x[:, 4] = np.nan, hide(x[:, 3], rate=0.99), np.arange(7000)
    x[:3000, 5], x[[3000, 6999], 6], x[4000, 7] = np.nan, (7.5, 3.5), 1e9
    monkeypatch.setattr("vadfast.data.table._GPU_CHUNK_ROWS", 2048)

    def picks(table):
        return open_source(table).subsample(Sampler(len(x), kinds, 200, np.random.default_rng(0))).positions

    class Counted(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            sent.extend([args[0].nbytes] if func.__name__ == "cpu" else [])
            return func(*args, **(kwargs or {}))

    wanted, sent = picks(x), []
    with a_gpu() as gpu, Counted():
        assert_array_equal(picks(torch.tensor(x, device=gpu)), wanted)
    assert 0 < sum(sent) <= x.size  # a byte a cell


def test_a_sampled_table_with_amortised_inference(monkeypatch):
    truth = correlated(rows=2500)
    monkeypatch.setattr(training_data, "most_rows", lambda columns: 2000)
    monkeypatch.setattr("vadfast.training.training_set._LARGE_ROWS", 1000)
    monkeypatch.setattr(
        "vadfast.training.initialisation.initial_model.Initialiser.most_epochs", lambda self, weights: 20
    )
    for name, value in {"_LEAST_ROWS": 2000, "_EPOCHS": 4, "_AS_GOOD": 1.3}.items():
        monkeypatch.setattr(f"vadfast.training.amortised.{name}", value)
    with a_gpu() as gpu:
        x = torch.tensor(hide(truth), device=gpu)
        model = vadfast.fit(x, hidden=(8,), latent_dim=2, effort="fast", members=1)
        assert model._ensemble.amortised is not None
        assert rmse(model.impute(x).cpu(), truth, hide(truth)) < 0.3
        assert model.posteriors.mean.device == gpu


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"training": "joint"},
        {"training": "impute"},
        {"generator": "miwae"},
        {"generator": "channels"},
        {"predictor": own_module(6, 2)},
    ],
    ids=["separate", "joint", "impute", "miwae", "channels", "own predictor"],
)
def test_a_classifier(options, tmp_path):
    labels = np.where(np.arange(len(X)) % 7, TRUTH[:, 1] > 0, np.nan)
    sizes = {name: MLP[name] for name in ("epochs", "latent_dim", "effort", "hidden")}
    options = {"epochs": 2, "kinds": MLP["kinds"], "prediction_samples": 16} | options
    if options.get("generator") != "channels":
        options["generator_options"] = sizes

    def job(device):
        x, y = torch.tensor(X, device=device), torch.tensor(labels, device=device)
        fitted = vadfast.VADClassifier(**options).fit(x, y)
        fitted.save(tmp_path / "model")
        loaded = vadfast.load(
            tmp_path / "model", device=device, predictor=own_module(6, 2) if "predictor" in options else None
        )
        return {
            "fitted": fitted.predict_proba(x[:20]),
            "loaded": loaded.predict_proba(X[:20]),
            "pickled": pickle.loads(pickle.dumps(fitted)).predict_proba(X[:20]),
        }

    assert_as_on_the_cpu(job)


def test_a_regressor_and_an_imputer():
    def job(device):
        options = {"generator_options": {"epochs": 2, "hidden": (8,), "effort": "fast"}, "hidden": (8,)}
        regressor = vadfast.VADRegressor(device=device, epochs=2, **options).fit(X[:, 1:], TRUTH[:, 0])
        mean, std = regressor.predict(X[:20, 1:], return_std=True)
        x = torch.tensor(X, device=device)
        imputer = vadfast.VADImputer(epochs=2, hidden=(8,), effort="fast", add_indicator=True).fit(x)
        assert imputer.model_._ensemble.device == device
        return {"mean": mean, "std": std, "filled": imputer.transform(x)}

    assert_as_on_the_cpu(job)


@pytest.mark.skipif(GPU, reason="the stand-in is not used")
def test_the_triton_kernels_get_only_the_cards_memory():
    with a_gpu(launched := set()) as gpu:
        check_against_reference(select("triton", gpu), gpu)  # which calls every op
        model = vadfast.fit(X[:20], device=gpu, **MLP | {"members": 1})
        assert np.isfinite(model.impute(X[:2])).all()
        assert np.isfinite(model.infer(X[:2]).mean).all()
    assert launched == set(TRITON_KERNELS)


@pytest.mark.skipif(GPU, reason="the stand-in is not used")
@pytest.mark.parametrize(
    "mistake",
    [
        lambda card, host: card + host,
        lambda card, host: card[1:].numpy(),
        lambda card, host: host.add_(card.sum()),
        lambda card, host: host[card.long()],
        lambda card, host: card.__setitem__(card > 0, host),
        lambda card, host: card.index_add(0, card.long(), card),
        lambda card, host: card.repeat(1000).cumsum(0),
        lambda card, host: card.long() @ card.long(),
        lambda card, host: select("triton", card.device).reparameterize(
            Latents(host[None], 0.0), None, 1, Stream(0)
        ),
    ],
)
def test_the_stand_in_refuses_what_a_card_would_get_wrong(mistake):
    from tests.stand_in_gpu import CardError

    with a_gpu() as gpu, pytest.raises(CardError):
        mistake(torch.ones(3, device=gpu), torch.ones(3))
