"""The agent's process. It gets its workspace and its key on standard input, and prints each `Activity` as JSON."""

import json
import pickle
import sys

from nightloop.agent.activity import Activity
from nightloop.errors import NightloopError
from nightloop.orchestrator.agent.rounds import Rounds
from nightloop.runs.ledger.ledger import open_ledger


def _tell(activity: Activity) -> None:
    print(json.dumps(activity._asdict()), flush=True)


def _main() -> None:
    workspace, key = pickle.load(sys.stdin.buffer)
    try:
        with open_ledger(workspace.ledger) as ledger:
            Rounds(workspace, workspace.config.loop.chat_agent, key, ledger, _tell).run()
    except NightloopError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    _main()
