import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from dataclasses import replace

from nightloop.api import Generation, Sampling, load_model
from nightloop.models.parse import parse
from nightloop.serving.batcher import Batchers
from tests.models.drawn import redrawn
from tests.support import stack


def test_clients_that_hang_up_leave_the_others_their_own_texts(talker, monkeypatch):
    def start(seed):
        sampling = Sampling(seed=seed, max_tokens=1 + 7 * seed, temperature=3)
        return Generation.of_text(trained, "A sailor " * (1 + seed % 9), sampling)

    async def listen(seed, seats):
        text = ""
        async with seats, aclosing(batchers.pieces(start(seed))) as pieces:
            async for piece in pieces:
                text += piece.text
                if seed in leaving:
                    break
        return text

    async def listen_to_all():
        seats = asyncio.Semaphore(10)
        return await asyncio.gather(*(listen(seed, seats) for seed in seeds))

    monkeypatch.setattr("nightloop.serving.batcher.ROUND_SECONDS", 0)  # so that a first piece is not the whole text
    trained = replace(load_model(talker), model=redrawn(parse(stack(vocab_size=270, recall=3))).float())
    seeds = range(40)
    leaving = seeds[1::3]
    alone = ["".join(start(seed)) for seed in seeds]
    batchers = Batchers(trained, cores=4)
    with ThreadPoolExecutor(1) as pool:  # Playwright may have an event loop in this thread
        texts = pool.submit(asyncio.run, listen_to_all()).result()
    assert all(alone[seed].startswith(texts[seed]) for seed in leaving)
    assert [seed for seed in seeds if seed not in leaving and texts[seed] != alone[seed]] == []
