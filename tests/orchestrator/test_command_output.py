import math
import tracemalloc
from pathlib import Path

import pytest

from schuss.orchestrator.command import OutputReader

SAMPLES = Path(__file__).parent / "output_samples"


def read(text, metric="val_loss", chunk=10**6, **options):
    reader = OutputReader(metric, **options)
    chunks = (text[start : start + chunk] for start in range(0, len(text), chunk))
    return [report for piece in chunks for report in reader.feed(1, piece)] + reader.finish()


def curve(reports, metric="val_loss"):
    return [(report.get("epoch"), report[metric]) for report in reports]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("epoch=3 val_loss=0.31", {"epoch": 3}),
        ("INFO:root:epoch=3/10, val_loss = 3.1e-1, val/acc=97.5%", {"epoch": 3, "val/acc": 97.5}),
        ('12:00 {"val_loss": 0.31, "ok": true, "note": "a=2"}', {}),
        ("Epoch 3: train_loss: 0.2 val_loss: 0.31.", {"epoch": 3, "train_loss": 0.2}),
        ("Epoch [3/10], Val Loss: 0.31", {"epoch": 3}),
        ("{'val_loss': '0.31', 'epoch': '1.5'}", {"epoch": 1.5}),
        ("{'val_loss': np.float32(0.31), 'n': np.int64(2)}", {"n": 2}),
        ("val_loss=tensor(0.3100, device='cuda:0', grad_fn=<MeanBackward0>) n=1", {"n": 1}),
        ("val_loss: tf.Tensor(0.31, shape=(), dtype=float32)", {}),
        ("val_loss=tensor([0.31]) ppl=1,234.5", {"ppl": 1234.5}),
        ('{"train": {"acc": 1}, "val_loss": 0.31}', {"train/acc": 1}),
        ('  "val_loss": 0.31,', {}),
        ("| epoch 3 | val_loss 0.31 |", {"epoch": 3}),
        ("epoch=5 val_loss=0.31 (best val_loss=0.20)", {"epoch": 5}),
        ("epoch=5 best val_loss=0.20, val_loss=0.31", {"epoch": 5}),
        ("best_val_loss=-.5 val_loss=0.31 saving", {"best_val_loss": -0.5}),
        ("WARNING:root:saved=True pool=max params: 1.2M val_loss=0.31", {}),
        ("model: baseline, took 3 min val_loss=0.31", {}),
        ('{"best": false, "args": "none", "val_loss": 0.31}', {}),
        ("config={'lr': 0.1} val_loss=0.31", {}),
        ("val_loss=0.31 --x=1 a=info took=1.5s version=1.2.3 eta: 0:01:02 {broken", {}),
    ],
)
def test_a_line_is_read_at_once(line, expected):
    assert OutputReader("val_loss").feed(1, f"{line}\n") == [expected | {"val_loss": 0.31}]


@pytest.mark.parametrize("line", ["acc[0]=nan", '{"acc[0]": NaN}', "acc[0]: tensor(nan)"])
def test_divergence_is_a_report(line):
    assert math.isnan(read(line, "acc[0]")[0]["acc[0]"])


@pytest.mark.parametrize(
    "line",
    [
        "Saving new best model (val_loss=0.2)",
        "Epoch 1: saved checkpoint, val_loss: 0.2",
        "(best val_loss=0.20)",
        "Best epoch: 3, val_loss: 0.2",
        "val_loss improved from 0.5 to 0.2",
        "val_loss: 0.5 -> 0.2",
        "val_loss=0.4 is the best so far",
        "Namespace(lr=0.1, val_loss=0)",
        "Config: {'lr': 0.1, 'val_loss': 0}",
        "Hyperparameters:\n  lr: 0.1\n  val_loss: 1.0",
        "Early stopping at epoch 2, val_loss=0.2",
        "Loaded model with val_loss=0.2",
        "before training: val_loss=9.0",
        "Final val_loss=0.2",
        "wrote runs/epoch=1-val_loss=0.20.ckpt",
        "Epoch 1 | Val Loss: 0.4",
    ],
)
def test_a_mention_is_no_report(line):
    text = f"epoch=1 val_loss=0.4\n{line}\nepoch=2 val_loss=0.3\n"
    assert curve(read(text)) == [(1, 0.4), (2, 0.3)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("best val_loss=0.2", [(None, 0.2)]),
        ("Final val_loss=0.3\nSaved (val_loss=0.2)", [(None, 0.3)]),
        ("val_loss=0.5\nFinal val_loss=0.3", [(None, 0.5), (None, 0.3)]),
        ("val_loss=0.5\nval_loss=0.5\nFinal val_loss=0.5", [(None, 0.5)] * 2),
        ("Namespace(val_loss=0)\nval_loss=0,31 val_loss=ınf", []),
        ("=== Epoch 1/2 ===\nval_loss=2\n=== Epoch 2/2 ===\nval_loss=1", [(1, 2), (2, 1)]),
        ("epoch=0 loss=1\nval_loss=2\nepoch=1 loss=1\nval_loss=1", [(0, 2), (1, 1)]),
        ("epoch: 50\nval_loss=2\nepoch 1 took 3 s\nval_loss=1", [(None, 2), (None, 1)]),
        ("Epoch 1 val_loss=3\nEpoch 2 new best val_loss=1\nEpoch 3 val_loss=2", [(1, 3), (2, 1), (3, 2)]),
        ("Epoch 1 val_loss=3\nEpoch 2 saving val_loss=1\nEpoch 2 val_loss=1", [(1, 3), (2, 1)]),
        ("Epoch 1 new best val_loss=3\nEpoch 2 new best val_loss=1", [(1, 3), (2, 1)]),
        ("Epoch 1 val_loss: 0.3\nval_loss=0.3123", [(1, 0.3), (1, 0.3123)]),
        ('{"val": {"loss": 0.3}, "best": {"val_loss": 0.1}}', [(None, 0.3)]),
        ("train loss=0.1 val loss=0.4", [(None, 0.4)]),
        ("[val] acc=0.1 loss=0.4\n[train] loss=0.2", [(None, 0.4)]),
    ],
)
def test_lines_are_read_in_their_context(text, expected):
    assert curve(read(text)) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("train loss=0.1 val loss=0.4", [0.4]),
        ("val loss=0.4 train loss=0.1", [0.4]),
        ("loss=0.1 val loss=0.4", [0.1]),
        ("train Loss: 0.1\nval Loss: 0.4\ntrain Loss: 0.05\nval Loss: 0.3\ntest Loss: 0.5", [0.4, 0.3]),
        ("Train Epoch: 1 [0/600 (0%)]\tLoss: 2.3\nTest set: Average loss: 0.03, Accuracy: 98/100", [0.03]),
        ('{"split": "train", "loss": 1}\n{"split": "val", "loss": 2}\nsplit=train loss=3', [2]),
        ("train loss=0.2\ntrain loss=0.1", [0.2, 0.1]),
        ("".join(f"epoch {epoch} train loss={epoch}\n" for epoch in range(5)), [0, 1, 2, 3, 4]),
        ("generator loss=0.1 critic loss=0.4", []),
    ],
)
def test_one_name_for_several_numbers(text, expected):
    assert [report["loss"] for report in read(text, "loss")] == expected


def test_the_progress_key_is_read_like_the_epoch():
    reports = read("step 100/1200 val_loss 0.5\nStep 1,100: lr=1\nval_loss=0.4", progress_key="step")
    assert [report["step"] for report in reports] == [100, 1100]


def test_a_line_that_is_printed_and_logged_counts_once():
    reader = OutputReader("loss")
    assert [len(reader.feed(stream, "loss=1\n")) for stream in (1, 2, 1, 2)] == [1, 0, 1, 0]


@pytest.mark.parametrize("chunk", [1, 3, 1000])
@pytest.mark.parametrize(
    ("output", "expected"),
    [
        ("loss=1\r\nloss=2", [1, 2]),
        ("\x1b[32mloss\x1b[0m=1\n", [1]),
        ("\rstep 1 loss=9\rstep 2 loss=8\nloss=1\n", [1]),
        ("[= ] 900ms loss=9\r[==] 1s loss=8\r\nloss=1\n", [1]),
        ("step 1 loss=9\rstep 2 loss=8\repoch 1 loss=1\n", [1]),
        ("step 1 loss=9\b\b\b\bstep 2 loss=8\n", []),
        ("\r 50%|█ | 1/2 [00:01<00:01,  1.0it/s, loss=9]\n\x1b[A", []),
        ("\r 50%|█ | 1/2 [00:01<00:01,  1.0s/it, loss=9]INFO loss=1\n", [1]),
        ("\rEpoch 1: 100%|█| 2/2 [00:01<00:00,  1.0it/s, loss=9]\nloss=1\n", [1]),
        ("\r1/2 [=>..] - ETA: 0s - loss: 9.0\b\r2/2 [====] - 0s 8ms/step - loss: 1.0\n", [1]),
    ],
)
def test_redraws_are_not_reports(output, expected, chunk):
    assert [report["loss"] for report in read(output, "loss", chunk)] == expected


@pytest.mark.parametrize("chunk", [7, 10**6])
@pytest.mark.parametrize(
    ("name", "metric", "expected"),
    [
        ("keras_verbose_1", "val_loss", [(1, 0.7835), (2, 0.7563), (3, 0.7538)]),
        ("keras_verbose_1", "loss", [(1, 0.7736), (2, 0.7486), (3, 0.735)]),
        ("keras_verbose_2", "val_loss", [(1, 0.691), (2, 0.6891), (3, 0.6889)]),
        ("keras_verbose_2", "loss", [(1, 0.6872), (2, 0.685), (3, 0.6838)]),
        ("lightning_tqdm", "val_loss", [(0, 1.27), (1, 0.286), (2, 0.1151941642165184)]),
        ("lightning_leave", "val_loss", [(0, 1.27), (1, 0.286), (2, 0.1151941642165184)]),
        ("lightning_tqdm", "train_loss", [(0, 1.62), (1, 0.318), (2, 0.116)]),
        ("lightning_tqdm", "test_loss", [(2, 0.1151941642165184)]),
        ("lightning_rich", "val_loss", [(2, 0.1151941642165184)]),
        ("lightning_rich", "train_loss", [(2, 0.116)]),
        ("hf_bar", "eval_loss", [(0.5, 4.566), (1, 3.319), (1.5, 2.894)]),
        (
            "hf_plain",
            "eval_loss",
            [(0.5, 0.6691), (1, 0.2738), *[(1.5, 0.1761)] * 2, (1.5, 0.17607219517230988)],
        ),
        ("xgboost", "validation_1-logloss", [(0, 0.5286), (1, 0.41068), (2, 0.33467)]),
        ("xgboost", "validation_0-error@0.7", [(0, 0.61616), (1, 0.12121), (2, 0.08081)]),
        ("xgboost", "test-rmse", [(0, 0.43902), (1, 0.41281), (2, 0.38734)]),
    ],
)
def test_the_output_of_real_libraries(name, metric, expected, chunk):
    paths = sorted(SAMPLES.glob(f"{name}.[oe][ur][tr]"))
    text = "".join(path.read_bytes().decode() for path in paths)
    assert curve(read(text, metric, chunk), metric) == expected


def test_lightning_reports_only_the_epochs_that_it_validated():
    def bar(epoch, batch, value):
        return f"\rEpoch {epoch}:  50%|█ | {batch}/2 [00:00<00:00, 9.1it/s, v_num=0, val_loss={value}]"

    validation = "\n\rValidation: |  | 0/? [00:00<?, ?it/s]\x1b[A"
    text = bar(1, 2, 9) + validation + bar(1, 2, 5) + bar(2, 0, 5) + bar(2, 2, 5)
    text += bar(3, 1, 5) + validation + bar(3, 1, 4) + bar(3, 2, 4) + validation + bar(3, 2, 4)
    assert curve(read(text)) == [(1, 5), (3, 4), (3, 4)]


@pytest.mark.parametrize(
    "pattern", [r"round (?P<epoch>\d+) scored (\S+)", r"round (?P<epoch>\d+) scored (?P<value>\S+)"]
)
def test_a_pattern_replaces_all_other_reading(pattern):
    text = "val_loss=9\nround 1 scored n/a\nround 2 scored 1,234.5.\n"
    assert read(text, pattern=pattern) == [{"epoch": 2, "val_loss": 1234.5}]


@pytest.mark.parametrize("pattern", ["(", "no group", r"(\d) (\d)", r"(?P<epoch>\d)"])
def test_bad_patterns_are_refused(pattern):
    with pytest.raises(ValueError, match="metric_pattern"):
        OutputReader("loss", pattern)


@pytest.mark.parametrize("line", ["Validation loss is 0.31", "val_loss was 0.31", "valid_loss=0.31"])
def test_the_error_quotes_near_misses(line):
    reader = OutputReader("val_loss")
    assert reader.feed(1, f"{line}\n" + "working\n" * 50) + reader.finish() == []
    assert all(part in reader.explain_no_report() for part in (line, "metric_pattern", "metric_file"))
    assert reader.tail() == ["working"] * 20


@pytest.mark.parametrize("text", ["x" * 2**16, ("x" * 1023 + "\r") * 64], ids=["one line", "a bar"])
def test_endless_output_takes_bounded_memory(text):
    reader = OutputReader("loss")
    tracemalloc.start()
    for _ in range(100):
        assert not reader.feed(1, text)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**20
    assert reader.feed(1, "\nloss=1\n") == [{"loss": 1}]
