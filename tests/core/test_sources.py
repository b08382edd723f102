"""Data that is not in memory gives the answer of the same data in memory."""

import threading

import datasets
import grain
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jslt
from jslt.core import batches, likelihoods, memory, sources
from jslt.core.streams import Stream
from tests.known import KEY, assert_right, problem_names, regression, squared_error

PROBLEM = regression(n=600, d=4)
X, Y = PROBLEM.data
SETTINGS = {"key": KEY, "localization": 1, "batch_size": 64, "precision": 0.03}


def loss_fn(w, batch):
    return squared_error(w, (batch["x"], batch["y"]))


class Records:
    def __init__(self, rows=None):
        self.rows = rows or [{"x": x, "y": y} for x, y in zip(X, Y, strict=True)]
        self.reads = []

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]

    def __getitems__(self, indices):
        self.reads.append((indices, threading.get_ident()))
        return [self.rows[index] for index in indices]


@pytest.fixture
def streamed(monkeypatch):
    monkeypatch.setattr(sources, "RESIDENT_BYTES", 0)
    monkeypatch.setattr("jslt.core.streams.CHUNK_ROWS", 100)


def memory_mapped(folder):
    for name, array in {"x": X, "y": Y}.items():
        np.save(folder / name, array)
    return {name: np.load(folder / f"{name}.npy", mmap_mode="r") for name in "xy"}


KINDS = {
    "memory map": memory_mapped,
    "Grain": lambda _: grain.MapDataset.source(Records().rows).map(dict),
    "Hugging Face": lambda _: datasets.Dataset.from_dict({"x": X, "y": Y}),
    "as NumPy": lambda _: datasets.Dataset.from_dict({"x": X, "y": Y}).with_format("numpy"),
}


@pytest.mark.parametrize("resident", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_source_gives_its_rows(kind, resident, tmp_path, request):
    resident or request.getfixturevalue("streamed")
    data = sources.open_data(KINDS[kind](tmp_path), np.dtype("float32"))
    assert isinstance(data, Stream) != resident
    rows = np.array([[5, 599, 5], [0, 700, 17]])
    batch = jax.jit(jax.vmap(batches.take, (None, 0)))(data, rows)
    np.testing.assert_array_equal(batch["x"], X[rows.clip(max=599)].astype("float32"))
    np.testing.assert_array_equal(batch["y"], Y[rows.clip(max=599)].astype("float32"))


@pytest.mark.slow
def test_a_streamed_run_is_right_and_never_reads_all_rows_at_once(streamed):
    source = Records()
    found = jslt.estimate_llc(loss_fn, PROBLEM.fit, source, **SETTINGS)
    assert_right(found, PROBLEM.llc())
    assert max(len(rows) for rows, _ in source.reads) <= 100
    assert len({thread for _, thread in source.reads} - {threading.get_ident()}) == 1


class Endless:
    """Rows that are made from their numbers."""

    def __init__(self, rows, broken=None):
        self.rows, self.broken, self.read = rows, broken, 0

    def __len__(self):
        return self.rows

    def __getitem__(self, index):
        raise NotImplementedError

    def __getitems__(self, indices):
        self.read += len(indices)
        angles = np.outer(indices, np.sqrt([2, 3, 5, 7]))
        if self.broken:
            angles[np.array(indices) % self.broken == self.broken - 1] = np.nan
        return list(np.sqrt(2) * np.cos(angles))


def own_llc(source):
    loss_fn = jslt.nll(lambda w, x: x @ w, "gaussian")
    question = {"nbeta": 3.0, "localization": 1.0, "labels": "own", "precision": 0.05}
    return jslt.estimate_llc(loss_fn, np.ones(4), source, key=KEY, batch_size=32, **question)


@pytest.mark.slow
def test_own_labels_never_read_a_stream_whole():
    """The inputs' covariance is the identity, so each weight adds 3 / 2(3 + 1)."""
    assert_right(own_llc(source := Endless(10**7)), 1.5)
    assert source.read < len(source) / 4


@pytest.mark.slow
def test_a_bad_row_of_a_sampled_stream_is_named_when_it_is_drawn():
    with pytest.raises(ValueError, match=r"data has NaN in row \d*9999,"):
        own_llc(Endless(10**7, broken=10_000))


def test_the_padding_of_a_sampled_stream_is_counted_on_a_fair_sample(streamed, tmp_path):
    lengths = np.sort(np.random.default_rng(0).integers(1, 9, 500_000))
    np.save(tmp_path / "y.npy", np.where(np.arange(8) < lengths[:, None], 0, -1).astype("int8"))
    labels = np.load(tmp_path / "y.npy", mmap_mode="r")
    stream = sources.open_data((labels, labels), np.dtype("float32"), sampled=True)
    read, counts = stream.reader.read, []
    stream.reader.read = lambda rows: (counts.append(len(rows)), read(rows))[1]
    share = likelihoods.for_data(jslt.nll(jnp.outer, "categorical"), stream).args[0].share
    assert share == pytest.approx(lengths.mean() / 8, rel=4 * likelihoods.SHARE_ERROR)
    assert sum(counts) < len(labels) / 4


@pytest.mark.parametrize("sampler", [jslt.SGLD(1e-4, 8), jslt.KineticLangevin(0.01, 10, 8, 3)])
def test_a_streamed_chain_is_the_one_in_memory_and_reads_ahead(streamed, sampler):
    stream = sources.open_data(Records(), np.dtype("float32"))
    reader, waiting = stream.reader, []
    serve = reader.serve
    reader.serve = lambda rows, upcoming: (
        waiting.append(np.asarray(rows).tobytes() in reader.ahead),
        serve(rows, upcoming),
    )[1]
    ends = []
    for data in (stream, {"x": X, "y": Y}):
        posterior = jslt.local_posterior(loss_fn, PROBLEM.fit, data, localization=1.0)
        run = jslt.run_chains(KEY, sampler, posterior, PROBLEM.fit, draws=10, chains=1)
        ends.append(run.state.position)
    np.testing.assert_allclose(*ends, atol=1e-5)
    assert waiting == [False] + [True] * (10 * getattr(sampler, "batches", 1) - 1)


def test_curvature_streams_too(streamed):
    matrix = jslt.dense_matrix(jslt.hessian(loss_fn, PROBLEM.fit, Records(), batch_size=64))
    np.testing.assert_allclose(matrix, PROBLEM.hessian, atol=1e-5)


def test_arrays_too_large_for_the_device_stay_on_the_host(streamed, monkeypatch):
    monkeypatch.setattr(memory, "device_capacity", lambda: X.nbytes)
    assert isinstance(sources.open_data((X, Y), np.dtype("float32")), Stream)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"x": X[0] * np.nan, "y": 1.0}, r"data\['x'\] has NaN in row 345"),
        ({"x": X[0, :3], "y": 1.0}, "differ in shape or in their fields, between rows 300 and 399"),
        ({"x": X[0]}, "differ in shape or in their fields"),
        ({"x": X[0], "y": "high"}, r"data\['y'\] holds <U\d+ values, not numbers"),
        (None, "nothing in row 345"),
    ],
)
def test_a_bad_row_is_named(streamed, row, message):
    source = Records()
    source.rows[345] = row
    with pytest.raises(ValueError, match=message):
        jslt.estimate_llc(loss_fn, PROBLEM.fit, source, key=KEY)


def test_what_cannot_be_streamed_is_refused(streamed):
    with pytest.raises(ValueError, match="the limit is 100,000,000"):
        jslt.estimate_llc(loss_fn, PROBLEM.fit, KINDS["Grain"](None).repeat(), key=KEY)
    with pytest.raises(ValueError, match="HMC needs all the data at once"):
        jslt.estimate_llc(loss_fn, PROBLEM.fit, Records(), sampler=jslt.HMC(0.1, 4), **SETTINGS)


def test_bfloat16_compute_is_right_where_its_grid_is_fine():
    def checked(w, batch):
        assert w.dtype == batch[0].dtype == jnp.bfloat16
        return squared_error(w, batch)

    found = jslt.estimate_llc(jslt.in_bfloat16(checked), PROBLEM.fit, PROBLEM.data, **SETTINGS)
    assert_right(found, PROBLEM.llc())


def test_half_precision_inside_a_model_is_noticed_where_its_grid_is_coarse():
    def inside(w, batch):
        return squared_error(jax.jit(lambda w: w.astype(jnp.bfloat16))(w), batch)

    settings = SETTINGS | {"nbeta": 1e6, "max_steps": 3000}
    found = jslt.estimate_llc(inside, PROBLEM.fit, PROBLEM.data, **settings)
    assert "rounding" in problem_names(found)
    assert abs(found.value - PROBLEM.llc(nbeta=1e6)) < 3 * found.stderr
