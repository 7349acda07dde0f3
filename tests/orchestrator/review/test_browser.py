"""MLflow's own UI in Chromium, as `schuss ui` serves it."""

import re
import shutil
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect
from services import Server
from simulation import TRAINING_SPACE, training
from workspace import SCHUSS, Workspace, free_port

METRIC = "val_loss"
ODD = "<b>*x*</b> :smile: @me www.a.b"

expect.set_options(timeout=120_000)


@pytest.fixture(scope="module")
def served(browser, simulate, empty_store):
    space = TRAINING_SPACE | {"tag": {"type": "choice", "values": [ODD]}}
    space["lr"] = space["lr"] | {"high": 0.01}  # none diverges
    settings = {"name": "net", "metric": METRIC, "trials": 10, "epochs": 4, "early_stopping": False}
    study = simulate(training, [("10.0.0.4", ["1"])], space=space, **settings).finish()
    shutil.copyfile(empty_store, study.storage.root / "mlflow.db")
    workspace, port = Workspace(study.folder), free_port()
    with Server([*SCHUSS, "ui", "study.yaml", f"--port={port}"], port, study.folder):
        workspace.schuss("sync")
        history = workspace.history()
        address = f"http://127.0.0.1:{port}/"
        yield SimpleNamespace(
            address=address, history=history, parent=f"{address}#/experiments/1/runs/{history.parent_run_id}"
        )


@pytest.fixture
def page(page):
    # On a first visit MLflow opens its assistant over a quarter of the window.
    page.add_init_script("localStorage.setItem('mlflow.assistant.fab.autoOpenedOnFirstLoad_v1', 'true')")
    yield page
    assert page.foreign == []


def is_shown(image):
    expect(image).to_be_visible()
    return image.evaluate("image => image.decode().then(() => image.naturalWidth > 0)")


def follow(page, name):
    page.goto(page.url.partition("#")[0] + page.get_by_role("link", name=name).first.get_attribute("href"))


def test_expand_the_study_compare_two_trials_and_open_a_curve(served, page):
    page.goto(f"{served.address}#/experiments")
    page.get_by_role("button", name="Model training").click()
    page.get_by_role("link", name="net", exact=True).click()
    study = page.get_by_role("row").filter(has=page.get_by_role("link", name="net", exact=True))
    expect(page.get_by_role("columnheader", name="Run Name").first).to_be_visible()
    expect(study).to_be_visible()
    expect(page.get_by_role("link", name="trial-")).to_have_count(0)
    study.get_by_role("button").first.click()
    expect(page.get_by_role("link", name="trial-")).to_have_count(10)
    for name in ("trial-0001", "trial-0002"):
        page.get_by_role("row").filter(has_text=name).get_by_role("checkbox").first.check()
    page.get_by_role("button", name="Compare", exact=True).click()
    expect(page.locator(".parcoords .axis-title", has_text="lr").first).to_be_visible()
    for number in (1, 2):
        expect(page.get_by_text(str(served.history.trials[number].config["lr"])).first).to_be_attached()

    page.goto(f"{served.address}#/experiments/1/runs/{served.history.best.run_id}")
    expect(page.get_by_text("10.0.0.4").first).to_be_visible()
    page.get_by_role("tab", name="Model metrics").click()
    page.get_by_placeholder("Search metric charts").fill(METRIC)
    expect(page.locator(".scatterlayer .trace").first).to_be_attached()
    plot = page.locator(".js-plotly-plot").filter(has=page.locator(".scatterlayer .trace")).first
    assert plot.evaluate("plot => [...plot.data[0].y]") == list(served.history.best.curve_values)


def test_the_study_names_its_best_and_shows_its_pictures(served, page):
    best = served.history.best
    page.goto(served.parent)
    description = page.get_by_test_id("note-editor-preview-content")
    expect(description).to_contain_text(f"Best: trial {best.number}, {METRIC} {best.value:.5g}")
    expect(description).to_contain_text(f"tag={ODD}")
    assert all(link.get_attribute("href").startswith("#/") for link in description.locator("a").all())
    page.get_by_text("Show more").click()
    assert [is_shown(image) for image in description.locator("img").all()] == [True] * 7

    page.get_by_role("tab", name="Artifacts").click()
    page.get_by_text("pictures", exact=True).click()
    page.get_by_text("curves.svg").click()
    assert is_shown(page.get_by_alt_text("pictures/curves.svg"))
    page.get_by_text("report.html").click()
    assert is_shown(page.frame_locator("iframe").first.get_by_alt_text("Timeline"))

    page.get_by_role("tab", name="Overview").click()
    follow(page, f"trial {best.number}")
    expect(page.get_by_role("heading", name=f"trial-{best.number:04}")).to_be_visible()


def test_the_saved_view_ranks_the_trials_and_filters_by_number(served, page):
    page.goto(served.parent)
    follow(page, "All trials")
    names = page.get_by_role("link", name="trial-")
    expect(names).to_have_count(10)
    ranked = [f"trial-{trial.number:04}" for trial in served.history.ranked()]
    assert sorted(names.all(), key=lambda name: name.bounding_box()["y"])[0].inner_text() == ranked[0]
    expect(page.get_by_role("columnheader", name="config/lr").last).to_be_visible()
    search = page.get_by_placeholder(re.compile("metrics.rmse"))
    search.fill("metrics.`config/lr` < 0.001")
    search.press("Enter")
    expect(names).to_have_count(sum(each.config["lr"] < 0.001 for each in served.history.trials.values()))
