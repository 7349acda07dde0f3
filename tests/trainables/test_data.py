import gzip
from pathlib import Path

import numpy as np
import pytest
import torch

from schuss.trainables import evaluate, load_model, train
from schuss.trainables.data import load_data
from schuss.trainables.normalization import fit_normalizer
from schuss.trainables.settings import read_settings
from schuss.trainables.splits import TensorSplit
from schuss.trainables.workers import SINGLE_PROCESS, WorkerGroup

POINTS = """
    X = torch.randn(200, 5, generator=torch.Generator().manual_seed(0))
    Y = (X[:, 0] > 0).long()
    X[:, 0] += 2 * Y - 1
    A, B = TensorDataset(X[:150], Y[:150]), TensorDataset(X[150:], Y[150:])

    class Stream(IterableDataset):
        def __iter__(self):
            return zip(X, Y)
"""


def prepare(data, with_test=False, **config):
    return load_data(read_settings({"data": data, **config}), {}, Path.cwd(), torch.device("cpu"), with_test)


def last(data, **config):
    return list(train({"data": data, "epochs": 4, "lr": 0.05, "model": {"width": 16}, **config}))[-1]


def numbered(count):
    return {"x": np.arange(count)[:, None], "y": np.arange(count) % 2}


def test_the_split_is_seeded_and_its_parts_are_disjoint():
    np.savez("n.npz", **numbered(100))

    def members(with_test, seed=None, **options):
        data = prepare({"name": "n.npz", "normalize": False, **options}, with_test, seed=seed)
        return {name: set(part.inputs.flatten().tolist()) for name, part in data.splits.items()}

    parts = members(True)
    assert {name: len(part) for name, part in parts.items()} == {"train": 70, "validation": 20, "test": 10}
    assert set.union(*parts.values()) == set(range(100))
    assert members(False, seed=5) == {"train": parts["train"], "validation": parts["validation"]}
    assert members(True, validation=0.3)["test"] == parts["test"]
    assert members(True, split_seed=1) != parts


def test_the_model_learns_from_the_training_part_alone(artifacts):
    x, y = np.random.default_rng(0).normal(5, 3, (60, 2)), np.arange(60) % 2
    np.savez("a.npz", x_train=x, y_train=y, x_val=x, y_val=y)
    np.savez("b.npz", x_train=x, y_train=y, x_val=x + 100, y_val=y, x_test=x * np.nan, y_test=y + 5)
    assert last("a.npz")["train_loss"] == last("b.npz")["train_loss"]
    model = load_model(artifacts)
    np.testing.assert_allclose([model.input_mean, model.input_spread], [x.mean(0), x.std(0)], rtol=1e-6)


@pytest.mark.parametrize(
    ("shape", "axes"), [((3,), (0,)), ((6, 6), (0, 1, 2)), ((3, 6, 6), (0, 2, 3)), ((6, 6, 3), (0, 1, 2))]
)
def test_normalisation_is_by_feature_or_channel(shape, axes):
    values = torch.randn(50, *shape, generator=torch.Generator().manual_seed(0)).cumsum(0) + 1e3
    scaled = fit_normalizer(values.split(16)).apply(values).numpy()
    np.testing.assert_allclose(scaled.mean(axes), 0, atol=1e-4)
    np.testing.assert_allclose(scaled.std(axes), 1, atol=1e-4)


def test_a_constant_feature_stays_zero():
    values = torch.full((70, 1), 0.1, dtype=torch.float64)
    assert fit_normalizer(values.split(16)).std == 1


def test_an_epoch_has_whole_batches_in_a_new_order_that_workers_share():
    part = TensorSplit(torch.arange(22), torch.arange(22))

    def epoch(size, workers=SINGLE_PROCESS, seed=0):
        return [inputs.tolist() for inputs, _ in part.shuffled(size, workers, seed)]

    assert len(set(np.ravel(epoch(4)))) == 20
    assert epoch(4) != epoch(4, seed=1)
    assert np.hstack([epoch(2, WorkerGroup(rank, 2)) for rank in range(2)]).tolist() == epoch(4)
    assert sorted(*epoch(100)) == list(range(22))


@pytest.mark.parametrize(
    "returned",
    [
        "X.double().numpy(), Y[:, None].numpy().astype('uint16')",
        "{'train': (X, Y.bool()), 'val': (X, Y)}",
        "A",
        "list(A), B, B",
        "random_split(A, [100, 50])",
        "DataLoader(A, 16, shuffle=True), DataLoader(B, 7)",
        "DataLoader([{'x': x, 'y': y} for x, y in A], collate_fn=lambda b: [*default_collate(b).values()])",
        "DataLoader(A, batch_size, sampler=SubsetRandomSampler(range(100))), B",
        "DataLoader(Stream(), batch_size), DataLoader(Stream(), 64)",
    ],
)
def test_the_forms_that_a_data_function_may_return(own_code, returned):
    own_code(f"{POINTS}\n    def load(batch_size): return {returned}")
    assert last("my.py:load", batch_size=10)["val_accuracy"] > 0.9


def test_the_tuned_batch_size_replaces_that_of_a_plain_loader(own_code):
    own_code(f"{POINTS}\n    def load(): return DataLoader(list(A), 16, shuffle=True), B")
    data = prepare("my.py:load")
    assert (data.batch_size(None), data.batch_size(50)) == (16, 50)
    assert [len(inputs) for inputs, _ in data.splits["train"].shuffled(50, SINGLE_PROCESS, 0)] == [50] * 3


def test_data_is_loaded_once_for_each_choice_of_arguments(own_code, capsys):
    own_code(f"{POINTS}\n    def load(size): print(size); return X[:size], Y[:size]")
    for lr, size in [(0.1, 100), (0.2, 100), (0.1, 150), (0.3, 100)]:
        last({"name": "my.py:load", "size": size}, lr=lr, epochs=1)
    assert capsys.readouterr().out.split() == ["100", "150"]


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        ("None", "no training part"),
        ("3", "must be .inputs, targets., a Dataset or a DataLoader"),
        ("{'train': A, 'valid': B}", "Did you mean 'val"),
        ("X, Y[:10]", "200 inputs but 10 targets"),
        ("X, Y - 1", "label -1 is no class number"),
        ("X, Y * 10**9", "data.task: regression"),
        ("X, nn.functional.one_hot(Y)", "one class number"),
        ("X, np.array(['cat', 'dog'] * 100)", "must be numbers"),
        ("X.log(), Y", "NaN or infinite"),
        ("[{'x': 1}] * 10", "pair of tensors"),
        ("Stream()", "return it in a DataLoader"),
        ("DataLoader(Stream(), 10)", "return a validation part too"),
        ("DataLoader(Stream(), 8), B", "Give the data function a `batch_size` argument"),
    ],
)
def test_bad_data_names_the_cause(own_code, returned, message):
    own_code(f"{POINTS}\n    def load(): return {returned}")
    with pytest.raises(ValueError, match=message):
        last("my.py:load", batch_size=10)


def write_idx(path, values):
    content = bytes([0, 0, 8, values.ndim]) + np.array(values.shape, ">u4").tobytes() + values.tobytes()
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)


def test_idx_files(tmp_path, artifacts):
    labels = np.arange(120, dtype=np.uint8) % 3
    images = np.zeros((120, 5, 7), np.uint8)
    images[np.arange(120), labels] = 255
    write_idx(tmp_path / "train-images-idx3-ubyte.gz", images)
    write_idx(tmp_path / "train-labels-idx1-ubyte.gz", labels)
    write_idx(tmp_path / "t10k-images.idx3-ubyte", images[:4])
    write_idx(tmp_path / "t10k-labels.idx1-ubyte", np.array([0, 1, 2, 1], np.uint8))
    assert last(str(tmp_path), model="cnn", batch_size=16)["val_accuracy"] == 1
    assert evaluate(artifacts)["accuracy"] == 0.75


def test_bad_files_name_the_cause(tmp_path):
    np.savez("keys.npz", images=np.zeros(3), y=np.zeros(3))
    np.savez("pickled.npz", x=np.array([{}]), y=np.zeros(1))
    (tmp_path / "cut").mkdir()
    for name in ("train-images-idx3-ubyte", "train-labels-idx1-ubyte"):
        (tmp_path / "cut" / name).write_bytes(bytes([0, 0, 8, 1, 0, 0, 0, 9, 1]))
    for name, message in {
        "keys.npz": "holds images, y. It needs x and y",
        "pickled.npz": "Cannot read the arrays",
        "missing.npz": "No such file",
        "cut": "no IDX file, or is cut short",
        ".": "needs train-images",
        "missing.py:load": "no file .*missing.py",
    }.items():
        with pytest.raises(ValueError, match=message):
            prepare(name)
