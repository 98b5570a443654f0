import re
import signal

import httpx
import psutil
from playwright.sync_api import expect, sync_playwright

from tests.fake_search import search
from tests.support import background, family, make_workspace, program, until


def test_ui_opens_on_the_ranked_table_in_a_real_browser(tmp_path):
    chromium = program("chromium")
    history = search(make_workspace(tmp_path), trials=8).history  # so `ui` also has to build MLflow's store
    best_first = sorted(history.trials.values(), key=lambda trial: trial.score)
    assert best_first not in (list(history.trials.values()), list(history.trials.values())[::-1])

    with background(tmp_path, "ui", "--no-browser") as ui, sync_playwright() as playwright:
        url = next(line.strip() for line in ui.stdout if line.startswith("http://127.0.0.1:"))
        browser = playwright.chromium.launch(executable_path=chromium)
        page = browser.new_page(viewport={"width": 1800, "height": 900})
        page.route(re.compile(r"^(?!http://127\.0\.0\.1)"), lambda route: route.abort())
        page.goto(url)
        for rank, trial in enumerate(best_first):
            row = page.locator(f'.ag-row[row-index="{rank}"]')
            name = row.get_by_text(history.candidates[trial.candidate].name, exact=True)
            expect(name).to_be_visible(timeout=60_000)
            expect(row.get_by_text(f"{trial.score:.4f}"[:4])).to_be_visible()
        page.screenshot(path=tmp_path / "ui.png")
        browser.close()

        sockets = [each for process in family(ui) for each in process.net_connections()]
        assert {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
        api = f"{url.partition('/#')[0]}/api/2.0/mlflow/experiments/search?max_results=1"
        assert [httpx.get(api, headers=host).status_code for host in ({}, {"Host": "example.com"})] == [200, 403]
        ui.send_signal(signal.SIGTERM)
        assert ui.wait(15) == 0
        until(lambda: not family(ui), seconds=15)
