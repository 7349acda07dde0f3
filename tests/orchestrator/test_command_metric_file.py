import json
import math
from pathlib import Path

import pytest

from schuss.orchestrator.command import MetricFileReader

SAMPLES = Path(__file__).parent / "output_samples"


def follow(path, versions, metric="loss"):
    """Write each version of a file from nothing, byte by byte, and poll after every byte."""
    reader = MetricFileReader(path, metric)
    rows = reader.poll()
    for version in versions:
        with path.open("wb", buffering=0) as file:
            for byte in version.encode():
                file.write(bytes([byte]))
                rows += reader.poll()
    return rows + reader.poll(is_final=True)


@pytest.mark.parametrize(
    ("name", "versions"),
    [
        ("m.json", ['{"loss": 0.25}', '{"loss": 0.15}']),
        ("m.json", ['[{"loss": 0.25}]', '[{"loss": 0.25}, {"loss": 0.15}]']),
        ("m.json", ['{"loss": [0.25], "x": []}', '\ufeff{"loss": [0.25, 0.15], "x": [1, 2]}']),
        ("m.json", ['{"loss": 0.15, "history": [{"loss": 0.25}, {"loss": 0.15}]}']),
        ("m.json", ['{"1": {"loss": 0.25}, "2": {"loss": 0.15}}']),
        ("m.json", ['{"loss": 0.25}\n{"loss": 0.15}\n']),
        ("m.jsonl", ['{"loss": 0.25}\r\n\r\ntorn\n{"lr": 1}\n{"loss": "0.15"}']),
        ("m.csv", ["\ufeffloss,note\r\n0.25,é\r\n0.15,b"]),
        ("m.csv", ["My run\nepoch;  loss\n1;0,25\n2;0,15\n"]),
        ("m.csv", ["loss\n0.25\n", "acc,loss\n,0.25\n1,\n,0.15\n"]),
        ("m.csv", ["loss,acc\n0.25,1\nacc,loss,x\n1,0.15,2\n1,0."]),
        ("m.tsv", ["acc\tloss\n1\t0.25\n\t0.15\n"]),
    ],
)
def test_each_row_is_returned_once_and_whole(tmp_path, name, versions):
    assert [row["loss"] for row in follow(tmp_path / name, versions)] == [0.25, 0.15]


@pytest.mark.parametrize(
    ("name", "metric", "epochs", "last"),
    [
        ("keras_log.csv", "val_loss", [0, 1, 2], 0.6889),
        ("keras_history.json", "val_loss", [None] * 3, 0.6889),
        ("lightning_metrics.csv", "val_loss", [0, 1, 2, 3], 0.1152),
        ("trainer_state.json", "eval_loss", [0.5, 1, 1.5], 0.1761),
    ],
)
def test_the_files_of_real_libraries(tmp_path, name, metric, epochs, last):
    rows = follow(tmp_path / name, [(SAMPLES / name).read_text()], metric)
    assert [row.get("epoch") for row in rows] == epochs
    assert round(rows[-1][metric], 4) == last


def test_nested_names_and_nan(tmp_path):
    text = json.dumps({"epoch": 1, "done": True, "val": {"loss": math.nan}})
    (row,) = follow(tmp_path / "m.json", [text, text], "val/loss")
    assert list(row) == ["epoch", "val/loss"]
    assert math.isnan(row["val/loss"])


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("m.json", None, "never wrote m.json"),
        ("m.json", '{"loss": ', "not valid JSON"),
        ("m.json", '{"a": {"loss": 1}, "b": {"loss": 2}}', "a/loss, b/loss"),
        ("m.csv", "epoch,val_loss\n1,2\n", "epoch, val_loss"),
    ],
)
def test_the_error_says_what_the_file_holds(tmp_path, name, text, message):
    if text:
        (tmp_path / name).write_text(text)
    reader = MetricFileReader(tmp_path / name, "loss")
    assert reader.poll(is_final=True) == []
    assert message in reader.explain_no_report()


def test_an_unknown_suffix_is_refused():
    with pytest.raises(ValueError, match=r"\.jsonl.*log\.txt"):
        MetricFileReader(Path("log.txt"), "loss")
