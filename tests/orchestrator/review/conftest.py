import shutil

import pytest
from playwright.sync_api import sync_playwright
from simulation import TRAINING_SPACE, Simulation, training

GPUS = [(f"10.0.0.{node}", [str(gpu)]) for node in (4, 5) for gpu in range(2)]


@pytest.fixture(scope="session")
def simulate(tmp_path_factory):
    return lambda *arguments, **settings: Simulation(
        tmp_path_factory.mktemp("simulated"), *arguments, **settings
    )


@pytest.fixture(scope="session")
def trained(simulate):
    """Return a study on four GPUs with completed, stopped and diverged trials. Tests must not change it."""
    start = [{"lr": 0.9, "momentum": 0.99}, {"lr": 0.1, "momentum": 0.998}, {"lr": 0.002, "momentum": 0.6}]
    settings = {"searcher": "gp", "trials": 40, "epochs": 9, "resources": {"gpus": 1}, "start": start}
    return simulate(training, GPUS, name="net", space=TRAINING_SPACE, **settings).finish()


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        pytest.skip("needs chromium on the PATH")
    with sync_playwright() as playwright:
        launched = playwright.chromium.launch(
            executable_path=chromium, args=["--disable-background-networking"]
        )
        yield launched
        launched.close()


@pytest.fixture
def page(browser):
    """Yield a laptop-sized page. Requests to other hosts are blocked, and listed in `foreign`."""
    context = browser.new_context(viewport={"width": 1440, "height": 900})
    context.set_default_timeout(120_000)
    opened = context.new_page()
    opened.foreign = []

    def refuse(route):
        opened.foreign.append(route.request.url)
        route.abort()

    context.route(lambda url: url.startswith("http") and not url.startswith("http://127.0.0.1:"), refuse)
    yield opened
    context.close()
