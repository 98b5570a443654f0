import os
import re
import signal
import stat
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import psutil
import pytest
from playwright.sync_api import expect, sync_playwright

from nightloop.rounding import format_estimate
from nightloop.runs.mirror.training import TrainingMirror
from nightloop.runs.views.leaderboard import leaderboard
from nightloop.runs.workspace import Workspace
from tests.fake_search import search
from tests.support import background, family, history_of, make_workspace, program, until

pytestmark = pytest.mark.slow

API = "/api/2.0/mlflow/experiments/search?max_results=1"
NAME = "attributes.`Run Name`"
PATIENCE_MS = 60_000
BROWSER = """#!/bin/sh
echo "$1" > "$0.draft" && mv "$0.draft" "$0.argument"
sleep 600
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    usual = os.umask(0o022)
    folder = make_workspace(tmp_path_factory.mktemp("ui"))
    search(folder, trials=14)  # so `ui` also has to build MLflow's store
    yield folder
    os.umask(usual)


@pytest.fixture(scope="module")
def served(folder):
    """The process, the link that it printed, and what it gave a browser that stays open."""
    browser = folder / "browser"
    browser.write_text(BROWSER)
    browser.chmod(0o755)
    with background(folder, "ui", env=os.environ | {"BROWSER": str(browser)}) as ui:
        link = next(line.strip() for line in ui.stdout if line.startswith("http://127.0.0.1:"))
        argument = folder / "browser.argument"
        until(argument.exists)
        yield ui, link, argument.read_text().strip()
        ui.send_signal(signal.SIGTERM)
        assert ui.wait(15) == 0
    assert list(folder.glob("runs/test/*.html")) == []


@contextmanager
def browser_page(width, height):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program("chromium"))
        page = browser.new_page(viewport={"width": width, "height": height})
        page.set_default_timeout(PATIENCE_MS)
        page.route(re.compile(r"^(?!http://127\.0\.0\.1|file:)|/mlflow/assistant/"), lambda route: route.abort())
        yield page
        browser.close()


def cell(page, row, column):
    return page.locator(f'.ag-row[row-index="{row}"] [col-id="{column}"]')


def expect_on_screen(locator, text):
    expect(locator).to_contain_text(text, timeout=PATIENCE_MS)
    expect(locator).to_be_in_viewport(ratio=0.8)


def test_ui_opens_on_the_candidates_with_their_trials_beneath_in_a_real_browser(folder, served):
    _, link, opened = served
    history = history_of(folder)
    champion, second, *others = leaderboard(history)
    assert min(trial.score for trial in history.trials.values()) < champion.score  # a lucky seed must not be first
    trials = history.trials_of(champion.candidate)

    def expect_the_champion_over_its_trials():
        expect_on_screen(cell(page, 0, NAME), f"★ {champion.name}")
        for place, trial in enumerate(trials, 1):
            expect_on_screen(cell(page, place, "metrics.`score`"), str(trial.score)[:5])
        expect_on_screen(cell(page, len(trials) + 1, NAME), second.name)

    with browser_page(1366, 768) as page:
        responses = []
        page.on("response", lambda response: responses.append((response.status, response.url)))
        page.goto(opened)
        for place, row in enumerate([champion, second, *others]):
            expect_on_screen(cell(page, place, NAME), row.name)
            expect_on_screen(cell(page, place, "metrics.`mean`"), str(row.score)[:5])
            expect_on_screen(cell(page, place, "metrics.`seeds`"), str(row.seeds))
        expect_on_screen(cell(page, 0, "tags.`standing`"), "champion")
        expect_on_screen(cell(page, 0, "tags.`interval`"), format_estimate(champion.score, champion.interval))
        parent = history.candidates[history.candidates[second.candidate].parent]
        expect_on_screen(cell(page, 1, "tags.`parent_name`"), parent.name)
        expect(cell(page, 1, "tags.`edit`")).to_be_in_viewport()
        assert page.url.startswith(link.partition("#")[0])

        cell(page, 0, NAME).get_by_role("button").click()
        expect_the_champion_over_its_trials()
        page.screenshot(path=folder / "laptop.png")
        cell(page, 1, NAME).get_by_role("link").click()
        page.get_by_role("tab", name="Artifacts").click()
        page.get_by_text("setting.json").first.click()
        expect(page.get_by_text("layer_loop").first).to_be_visible(timeout=PATIENCE_MS)
        while "/runs/" in page.url:
            page.go_back()
        expect_the_champion_over_its_trials()
        page.reload()
        expect_the_champion_over_its_trials()

        assert [url for status, url in responses if status == 403] == []
        assert page.context.cookies() == []  # which every other port would be sent too

        page.evaluate("localStorage.clear()")
        page.goto("about:blank")
        page.set_viewport_size({"width": 390, "height": 844})
        page.goto(link)
        expect_on_screen(cell(page, 0, NAME), f"★ {champion.name}")
        expect_on_screen(cell(page, 0, "metrics.`mean`"), str(champion.score)[:5])
        page.screenshot(path=folder / "phone.png")


def test_nothing_is_served_without_the_token(served):
    ui, link, _ = served
    address = link.partition("/#")[0]
    origin, _, token = address.rpartition("/")
    assert httpx.get(address + API, timeout=60).json()["experiments"][0]["name"] == "test"
    assert httpx.get(address + API, headers={"Host": "example.com"}).status_code == 403
    for prefix in ("", f"/{token[:-1]}", f"/{token}0", f"/{token[::-1]}", "/é"):
        for method, path in [("GET", "/"), ("GET", "/health"), ("GET", API), ("POST", "/graphql"), ("OPTIONS", API)]:
            refusal = httpx.request(method, origin + prefix + path)
            assert (refusal.status_code, token in refusal.text) == (403, False)

    sockets = [each for process in family(ui) for each in process.net_connections("all")]
    listening = [tuple(each.laddr) for each in sockets if each.status == psutil.CONN_LISTEN]
    assert listening == [("127.0.0.1", urlsplit(link).port)]
    for process in family(ui):
        with suppress(psutil.NoSuchProcess):
            assert token not in str([process.cmdline(), process.environ()])


def files_that_others_can_read(folder):
    for path in folder.iterdir():
        mode = path.stat().st_mode
        if path.is_dir() and mode & (stat.S_IXGRP | stat.S_IXOTH):
            yield from files_that_others_can_read(path)
        elif path.is_file() and mode & (stat.S_IRGRP | stat.S_IROTH):
            yield path


def test_nor_can_others_read_the_stored_files(folder, served):
    training = TrainingMirror(Workspace(folder), "an id", "tiny", {})
    training.catch_up([{"tokens": 5, "time": 1.0, "preview": "Once"}], "FINISHED")
    assert training.fault is None
    exposed = [path for path in files_that_others_can_read(folder / "runs") if path.stat().st_size]
    assert {path.relative_to(folder) for path in exposed} <= {Path("runs/.gitignore")}
