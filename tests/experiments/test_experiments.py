"""`vadfast reproduce --quick`, on made-up files of the documented form."""

import csv
import math

import numpy as np
import pytest

from tests.tables import correlated
from vadfast import masks
from vadfast.cli import main
from vadfast.experiments import datasets, paper, published, study, synthetic
from vadfast.experiments.job import Job
from vadfast.experiments.metrics import errors, frechet_distance


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    faces = correlated(rows=120, columns=12)
    faces[::7, 2:4] = np.nan
    np.savez(folder / "muct68.npz", X=faces, groups=np.arange(120) // 4)
    np.savez(
        folder / "mosei.npz", X=correlated(rows=120, columns=9), modality_ranges=[[0, 2], [2, 6], [6, 9]]
    )
    pixels = (100 * correlated(rows=156, columns=784) + 100).clip(0, 255).astype(np.uint8)
    pixels[:, 60:] = 0  # most real pixels are blank too
    np.savez(folder / "mnist.npz", X=pixels, n_train=140)
    return folder


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    return tmp_path_factory.mktemp("out")


def reproduce(name, data, out):
    assert main(["reproduce", name, "--quick", "--data", str(data), "-o", str(out)]) == 0
    assert (out / f"{name}.png").read_bytes().startswith(b"\x89PNG")
    with (out / f"{name}.csv").open() as file:
        return list(csv.DictReader(file)), (out / f"{name}.md").read_text("utf-8")


@pytest.mark.parametrize(
    ("name", "runs", "figure"),
    [
        ("synthetic", 24, "0.54663"),
        ("landmarks", 8, "0.00396"),
        ("modalities", 8, "2.3084"),
        ("transfer", 12, "0.76105"),
        ("optimizers", 4, "0.1009"),
        ("variance", 6, "learned"),
        ("mnist", 8, "0.03370"),
    ],
)
def test_each_experiment_leaves_its_results_beside_the_papers(name, runs, figure, data, out):
    records, text = reproduce(name, data, out)
    assert len(records) == runs
    assert all(0 < float(record["full"]) < math.inf for record in records)
    assert figure in text
    assert ("other data" in text) == (name not in ("modalities", "variance", "mnist"))
    for sheet in {"mnist": ["mnist-digits"], "variance": ["variance-samples"]}.get(name, []):
        assert (out / f"{sheet}.png").stat().st_size > 1000


def test_a_rerun_resumes_and_a_new_run_repeats(data, out, tmp_path, monkeypatch):
    first, _ = reproduce("modalities", data, out)
    fresh, _ = reproduce("modalities", data, tmp_path)
    assert [each["missing"] for each in fresh] == [each["missing"] for each in first]
    monkeypatch.setattr(study, "fit", None)
    assert reproduce("modalities", data, out)[0] == first


def tiny_study(folder):
    """A study of small whole numbers, whose hash is the same on every machine, and options for it."""
    split = datasets.Split(*np.arange(360, dtype=np.float32).reshape(3, 30, 4) % 7)
    job, data = Job(folder, quick=True), datasets.Dataset("tiny", split, masks.at_random)
    return study.Study(job, data, paper.SYNTHETIC), paper.SYNTHETIC.grid(job, "VAD")[0]


def test_runs_keep_the_names_that_the_release_gave_them(tmp_path):
    tiny, options = tiny_study(tmp_path)
    tiny.validate(options, 0.5)
    tiny.test(options, 0.5, 0.5)
    names = {path.stem for path in (tmp_path / "runs").iterdir()}
    assert names == {"f914866e0a045df7", "caa476f6cf242efc", "36480827c11ee98d"}


def test_a_run_that_diverges_is_recorded_but_another_error_is_raised(tmp_path):
    tiny, options = tiny_study(tmp_path)
    unstable = options | {"learning_rate": 1e9}
    record = tiny.test(unstable, 0.5, 0.5)
    assert record["diverged"]
    assert math.isnan(record["full"])
    assert tiny.validate(unstable, 0.5) == math.inf
    with pytest.raises(ValueError, match="latent_dim"):
        tiny.test(options | {"latent_dim": -1}, 0.5, 0.5)


def test_settings_are_chosen_without_the_hidden_cells_or_the_test_rows(tmp_path):
    job = Job(tmp_path, quick=True)
    clean = datasets.synthetic(job, 2)
    parts = [np.where(*clean.part(name, 0.5, 0)[::-1], 1e3) for name in ("train", "validation")]
    spoiled = datasets.Dataset("spoiled", datasets.Split(*parts, clean.split.test + 1e3), clean.hide)
    options = paper.SYNTHETIC.grid(job, "VAD")[0]
    first, second = (
        study.Study(job, each, paper.SYNTHETIC).validate(options, 0.5) for each in (clean, spoiled)
    )
    assert clean.digest != spoiled.digest
    assert first == second < 1


def test_both_models_get_the_same_grid(tmp_path):
    for full, points in ((False, 5), (True, 54)):
        vad, vae = (paper.MNIST.grid(Job(tmp_path, full=full), model) for model in ("VAD", "VAE"))
        assert len({str(each) for each in vad}) == points
        shared = [name for name in vae[0] if name != "inference"]
        assert [[each[name] for name in shared] for each in vad] == [
            [each[n] for n in shared] for each in vae
        ]


def test_the_three_errors():
    truth, guess = np.array([[0, 0, 0, np.nan]]), np.array([[1, 2, 4, 9]])
    found = errors(guess, truth, np.array([[True, True, False, False]]))
    assert found == {"full": 7, "missing": 16, "partial": 2.5}


@pytest.mark.parametrize("modalities", [2, 4, 6])
def test_the_re_creation_has_the_papers_threshold_and_five_sources_a_modality(modalities):
    x = synthetic.multimodal(4000, 300, modalities, seed=0).astype(float)
    assert x.var(0).mean() == pytest.approx(0.54663, rel=1e-4)
    sources = x.reshape(4000, modalities, -1)[:, :, :5].reshape(4000, -1)
    assert np.abs(np.corrcoef(sources.T) - np.eye(5 * modalities)).max() < 0.08


def test_groups_and_repeated_rows_stay_on_one_side_of_the_split(tmp_path):
    x = np.column_stack([np.arange(400) // 4, np.arange(400) // 2]).astype(np.float32)
    parts = datasets._split(Job(tmp_path), {"groups": x[:, 0]}, x)
    assert sum(len(set(part[:, 0])) for part in parts) == 100
    assert [len(part) for part in parts] == [140, 20, 40]


def test_the_papers_tables_are_whole():
    for rows in published.TABLES.values():
        assert {len([*map(float, figures.split())]) for figures in rows.values()} == {9}
        assert {model for model, _ in rows} <= {"VAD", "VAE", "VAD with SGD"}


def test_the_frechet_distance_of_a_stretch_and_a_shift():
    x = correlated(noise=1)
    x -= x.mean(0)
    assert frechet_distance(x, 3 * x + 1) == pytest.approx(6 + 4 * x.var(0).sum())


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (None, "has no file mosi.npz"),
        (b"a,b\n", "not an .npz file"),
        ({"x": np.ones((9, 4))}, "must hold X"),
        ({"X": np.ones((9, 4))}, "needs modality_ranges"),
        ({"X": np.ones((9, 4)), "modality_ranges": [[0, 1], [2, 4]]}, "needs modality_ranges"),
        ({"X": np.ones((9, 4)), "modality_ranges": [[0, 2], [2, 4]]}, "too few distinct rows"),
        ({"X": np.ones((9, 4)), "groups": [1]}, "one label for each row"),
    ],
)
def test_a_bad_file_is_explained(arrays, message, tmp_path, capsys):
    if isinstance(arrays, bytes):
        (tmp_path / "mosi.npz").write_bytes(arrays)
    elif arrays:
        np.savez(tmp_path / "mosi.npz", **arrays)
    assert main(["reproduce", "modalities", "--data", str(tmp_path), "-o", str(tmp_path)]) == 1
    assert message in capsys.readouterr().err
