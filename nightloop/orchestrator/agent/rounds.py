"""The agent's life: wait for a verdict, ask for an idea, hand back what is wrong with it, and submit it."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from nightloop.agent.activity import Activity, Phase
from nightloop.agent.limits import bar_to_a_round
from nightloop.agent.prompt import TooLargeError, repair_messages
from nightloop.agent.schema import reply_format
from nightloop.config.chat_agent import ChatAgent
from nightloop.errors import InputError
from nightloop.hooks.rounds import count_submissions, has_champion
from nightloop.llm.client import Completion, Message
from nightloop.llm.errors import ContextError
from nightloop.orchestrator.agent.asking import Asker, LimitError, StopError
from nightloop.orchestrator.agent.bench import Bench, Submitted
from nightloop.runs import switch as switches
from nightloop.runs.ledger.exchanges import Exchange, Fate
from nightloop.runs.ledger.ledger import Ledger
from nightloop.runs.workspace import Workspace, open_workspace

POLL_SECONDS = 0.25
BARREN_ROUNDS = 10
"""After so many rounds in a row without a submission, the model is taken to be unfit for the task."""


class Rounds:
    """Works through a search's rounds. All that must outlast a kill is in the ledger's exchanges."""

    def __init__(
        self, workspace: Workspace, agent: ChatAgent, key: str, ledger: Ledger, tell: Callable[[Activity], None]
    ) -> None:
        self._workspace = workspace
        self._agent = agent
        self._key = key
        self._ledger = ledger
        self._tell = tell
        self._asker = Asker(workspace.config.loop, agent, key, ledger, tell)
        self._last_error = ""

    def run(self) -> None:
        """Go on until a limit or a lasting fault, and then tell why it has stopped."""
        phase = Phase.STOPPED
        try:
            barren = 0
            while barren < BARREN_ROUNDS:
                self._wait_for_our_turn()
                barren = 0 if self.play_round() else barren + 1
            reason = f"{BARREN_ROUNDS} rounds in a row brought no valid reply. See `nightloop rounds`"
        except LimitError as error:
            phase = Phase.FINISHED
            reason = str(error)
        except StopError as error:
            reason = str(error)
        except TooLargeError as error:
            reason = f"{error}. Give the model more, or list fewer files in loop.agent.editable"
        self._tell(Activity(phase, f"stopped: {reason}", is_news=True))

    def play_round(self) -> bool:
        """Ask for an idea until one is valid or the repairs are used up, and return whether one was submitted."""
        if switches.read(self._workspace.root).enabled:  # a new goal or a lower limit takes effect
            self._workspace = open_workspace(self._workspace.root)
            self._asker.loop = self._workspace.config.loop
        usage = self._ledger.agent_usage()
        bar = bar_to_a_round(self._workspace.config.loop, usage)
        if bar:
            raise LimitError(bar)

        number = usage.rounds + 1
        bench = Bench(self._workspace, self._agent, self._ledger.history(), self._key)
        refused: tuple[str, str] | None = None
        for _ in range(1 + self._agent.repairs):
            exchange, completion = self._ask(number, bench, refused)
            try:
                submitted = _submit(bench, completion, name=f"agent-{number}")
            except InputError as error:
                complaint = bench.masked(str(error))
                self._ledger.put_exchange(replace(exchange, outcome=Fate.REFUSED, detail=complaint))
                refused = (completion.answer, complaint)
            else:
                self._record(exchange, submitted)
                return True
        self._last_error = complaint
        self._tell(Activity(Phase.WAITING, f"round {number} brought no valid reply: {complaint}", is_news=True))
        return False

    def _wait_for_our_turn(self) -> None:
        """Wait until there is a champion and every submission has its verdict, so that the brief is worth reading."""
        if not self._has_a_champion():
            self._tell(Activity(Phase.WAITING, "waiting for a champion"))
        elif self._is_a_verdict_due():
            self._tell(Activity(Phase.WAITING, "waiting for a verdict"))
        while self._is_a_verdict_due() or not self._has_a_champion():
            time.sleep(POLL_SECONDS)

    def _has_a_champion(self) -> bool:
        if not has_champion(str(self._workspace.ledger)):
            return False
        history, _ = self._ledger.excerpt(top=1)  # it may since have broken a constraint, or been disqualified
        return history.champion_verdict is not None

    def _is_a_verdict_due(self) -> bool:
        _, pending = count_submissions(str(self._workspace.ledger))
        return pending > 0

    def _ask(self, number: int, bench: Bench, refused: tuple[str, str] | None) -> tuple[Exchange, Completion]:
        """Ask with ever shorter prompts until one fits. `refused` is this round's last reply, and its error."""
        hints = {}
        if refused and not bench.takes_code:  # a first reply is left free, so that the model may think aloud
            hints["response_format"] = reply_format(self._workspace.config)
        while True:
            context = self._asker.context
            prompt = bench.prompt(self._last_error, context)
            messages = [Message(role="user", content=prompt)]
            if refused:
                messages = repair_messages(self._workspace.config, prompt, *refused, context)
            try:
                return self._asker.ask(number, messages, hints)
            except ContextError:
                continue

    def _record(self, exchange: Exchange, submitted: Submitted) -> None:
        done = replace(exchange, outcome=Fate.SUBMITTED, detail=submitted.hypothesis, submission=submitted.number)
        self._ledger.put_exchange(done)
        self._last_error = ""
        text = f"round {exchange.round} submitted: {submitted.hypothesis or 'no hypothesis was given'}"
        self._tell(Activity(Phase.WAITING, text, is_news=True))


def _submit(bench: Bench, completion: Completion, name: str) -> Submitted:
    """Submit a reply. One that was cut off counts if its JSON is whole, unless more edits might have followed."""
    if not completion.is_cut_off:
        return bench.submit(completion.answer, name)
    if not bench.takes_code:
        with suppress(InputError):
            return bench.submit(completion.answer, name)
    raise InputError("The reply was cut off at the limit on its tokens. Think and write less.")
