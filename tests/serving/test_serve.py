import asyncio
import json
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import psutil
import pytest
from playwright.sync_api import expect, sync_playwright

from nightloop.api import Generation, Sampling, load_model
from nightloop.serving.server import Server
from tests.support import background, program, until
from tests.training.long.conftest import ANSWERS

pytestmark = pytest.mark.slow
SLOW = os.environ | {"NIGHTLOOP_KERNELS": "off"}  # so that a long reply outlasts a test
SCREENS = {"laptop": {"width": 1280, "height": 720}, "phone": {"width": 375, "height": 667}}


def serving(folder, env=None):
    with background(folder, "serve", ".", "--port", "0", env=env) as server:
        url = server.stdout.readline().split()[-1]
        listeners = [own for own in psutil.Process(server.pid).net_connections() if own.status == psutil.CONN_LISTEN]
        assert [own.laddr.ip for own in listeners] == ["127.0.0.1"]
        yield url
        server.terminate()
        assert "Traceback" not in server.communicate(timeout=30)[0]
        assert server.returncode == 0


@pytest.fixture(scope="module")
def url(talker):
    yield from serving(talker)


@pytest.fixture
def client(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)


def asking(question):
    return {"model": "tiny", "messages": [{"role": "user", "content": question}], "temperature": 0}


@pytest.mark.filterwarnings("ignore:deprecated")  # its /completions
def test_the_official_client(client):
    assert [model.id for model in client.models.list()] == ["tiny"]
    reply = client.chat.completions.create(**asking("你好"))
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (ANSWERS["你好"], "stop")
    *chunks, last = client.chat.completions.create(
        **asking("你好"), stream=True, stream_options={"include_usage": True}
    )
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == ANSWERS["你好"]
    assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason) == ("assistant", "stop")
    assert last.usage == reply.usage
    request = {"model": "tiny", "prompt": "<img src", "max_tokens": 3, "seed": 1}
    whole, stream = client.completions.create(**request), client.completions.create(**request, stream=True)
    assert whole.choices[0].text == "".join(chunk.choices[0].text for chunk in stream) != ""
    assert (whole.usage.completion_tokens, whole.choices[0].finish_reason) == (3, "length")
    for bad, message in [({"n": 2}, "n is not supported"), ({"top_p": 7}, "top_p: 7"), (asking(""), "is empty")]:
        with pytest.raises(openai.BadRequestError, match=message):
            client.chat.completions.create(**asking("你好") | bad)


def test_conversations_at_once_are_independent(client):
    def answer(question):
        return "".join(
            own.choices[0].delta.content for own in client.chat.completions.create(**asking(question), stream=True)
        )

    with ThreadPoolExecutor(9) as pool:
        assert list(pool.map(answer, [*ANSWERS] * 3)) == [*ANSWERS.values()] * 3


@pytest.mark.filterwarnings("ignore:deprecated")
def test_a_seed_gives_the_same_reply_among_others_as_alone(client, talker):
    def reply(seed):
        return client.completions.create(model="tiny", prompt="你好" * seed, temperature=4, seed=seed).choices[0].text

    seeds = range(1, 25)
    trained = load_model(talker)
    alone = ["".join(Generation.of_text(trained, "你好" * seed, Sampling(temperature=4, seed=seed))) for seed in seeds]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(reply, seeds)) == alone


def test_what_is_refused(url):
    def status(**request):
        return httpx.post(f"{url}/v1/chat/completions", trust_env=False, **request).status_code

    headers = [{"Origin": url}, {"Origin": "http://example.com"}, {"Origin": "null"}, {"Host": "example.com"}]
    assert [status(json=asking("你好"), headers=own) for own in headers] == [200, 403, 403, 403]
    assert [status(content=body) for body in (b"{", b"[]", b"[" * 99999, json.dumps(asking("\ud800")))] == [400] * 4
    assert status(json=asking("你好") | {"max_tokens": 10**9}) == 400
    assert status(json=asking("你好" * 999)) == 200
    for framing in (
        b"Content-Length: 999999999\r\n\r\n",
        b"Transfer-Encoding: chunked\r\n\r\n100001\r\n" + b" " * 0x100001,
    ):
        with posting(url, framing) as connection:
            assert connection.recv(12).endswith(b"413")


@pytest.mark.parametrize("stream", [False, True])
def test_a_model_that_has_diverged_says_so(talker, stream):
    async def post():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(Server(trained, 80, cores=2))) as client:
            return await client.post("http://localhost/v1/completions", json={"prompt": "A", "stream": stream})

    trained = load_model(talker)
    trained.model.head.logits.weight.data.fill_(float("nan"))
    with ThreadPoolExecutor(1) as pool:  # Playwright has an event loop in this thread
        last_line = pool.submit(asyncio.run, post()).result().text.strip().splitlines()[-1]
    assert "not finite" in json.loads(last_line.removeprefix("data: "))["error"]["message"]


def posting(url, rest):
    connection = socket.create_connection(("127.0.0.1", httpx.URL(url).port), timeout=30)
    connection.sendall(f"POST /v1/completions HTTP/1.1\r\nHost: {url.removeprefix('http://')}\r\n".encode() + rest)
    return connection


@pytest.fixture(scope="module")
def endless(liquid):
    yield from serving(liquid, SLOW)


@pytest.mark.parametrize("stream", [False, True])
def test_a_dropped_client_frees_its_work(endless, stream):
    def at_work():
        return httpx.get(f"{endless}/health", trust_env=False).json()["at_work"]

    body = json.dumps(
        {"prompt": "The", "max_tokens": 16384, "temperature": 0, "repetition_penalty": 1, "stream": stream}
    )
    with posting(endless, f"Content-Length: {len(body)}\r\n\r\n{body}".encode()):
        until(at_work)
        assert all(at_work() for _ in range(10))
    until(lambda: not at_work(), seconds=10)  # the whole reply would take far longer


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium"))


def opened(browser, url, screen):
    page = browser.new_page(viewport=screen)
    page.goto(url)
    page.get_by_label("Temperature").fill("0")
    return page


def ask(page, question):
    page.get_by_label("Message").fill(question)
    page.get_by_role("button", name="Send").dblclick(delay=20)


def is_at_end(page):
    return page.get_by_role("log").evaluate("log => log.scrollHeight - log.scrollTop - log.clientHeight < 5")


@pytest.mark.parametrize("screen", SCREENS.values(), ids=SCREENS)
def test_a_conversation_in_a_real_browser(browser, url, screen, tmp_path):
    page, other = opened(browser, url, screen), opened(browser, url, screen)
    for question, answer in ANSWERS.items():
        ask(page, question)
        expect(page.locator(".assistant").last).to_have_text(answer)
        expect(page.get_by_role("button", name="Send")).to_be_enabled()
    assert (page.locator("img, .note").count(), page.locator("p").count(), other.locator("p").count()) == (0, 6, 0)
    expect(page.get_by_role("heading")).to_have_text("tiny")

    page.get_by_label("Max tokens").fill("3")
    page.get_by_label("Message").fill("colour?")
    page.keyboard.press("Enter")
    expect(page.locator(".note")).to_contain_text("Cut short: the reply reached Max tokens.")
    page.get_by_label("Message").fill("not sent yet")
    shown = page.get_by_role("log").inner_text()
    page.reload()
    assert page.get_by_role("log").inner_text() == shown
    kept = [page.get_by_label(name).input_value() for name in ("Temperature", "Max tokens", "Message")]
    assert kept == ["0", "3", "not sent yet"]
    assert page.evaluate("document.documentElement.scrollWidth") <= screen["width"]
    page.screenshot(path=tmp_path / "chat.png")

    page.get_by_label("Max tokens").fill("99")
    page.get_by_role("button", name="Retry").click()
    expect(page.locator(".assistant").last).to_have_text(ANSWERS["colour?"])
    assert (page.locator(".note").count(), page.locator("p").count()) == (0, 8)
    page.get_by_role("button", name="New chat").click()
    page.reload()
    assert page.locator("p").count() == 0


def test_the_page_while_a_reply_comes_and_the_server_goes(browser, liquid, tmp_path):
    def grows(page):
        reply = page.locator(".assistant").last
        length = len(reply.text_content())
        until(lambda: len(reply.text_content()) > length)

    with background(liquid, "serve", ".", "--port", "0", env=SLOW) as server:
        url = server.stdout.readline().split()[-1]
        pages = {name: opened(browser, url, screen) for name, screen in SCREENS.items()}
        for page in pages.values():
            page.get_by_label("Max tokens").fill("16384")
            ask(page, "The\n" * 40 + "cat")
            grows(page)
            page.get_by_role("button", name="Stop").click()
            expect(page.locator(".note")).to_contain_text("you stopped the reply")
            ask(page, "The dog")
            grows(page)
            assert is_at_end(page)
            page.get_by_role("log").evaluate("log => log.scrollTop = 10")
            grows(page)
            assert page.get_by_role("log").evaluate("log => log.scrollTop") == 10
            page.reload()
            expect(page.locator(".note.error")).to_contain_text("connection to the server was lost")
            assert page.locator(".assistant").last.text_content()
        for page in pages.values():
            page.get_by_role("button", name="Retry").click()
        for page in pages.values():
            grows(page)
        with posting(url, b"Content-Length: 99\r\n\r\n{"):  # a client that is stuck in its request
            server.send_signal(signal.SIGINT)
            printed, _ = server.communicate(timeout=30)
        assert (printed.count("\n") <= 1, server.returncode) == (True, 0), printed

    for name, page in pages.items():
        expect(page.locator(".note.error")).to_contain_text("connection to the server was lost")
        partial = page.locator(".assistant").last.text_content()
        page.screenshot(path=tmp_path / f"{name}.png")
        page.get_by_role("button", name="Retry").click()
        expect(page.locator(".note.error")).to_contain_text("cannot be reached")
        assert page.locator(".assistant").last.text_content() == partial != ""
