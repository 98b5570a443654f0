"""The commands for corpora."""

from typing import TYPE_CHECKING

import typer

from nightloop.cli.output import AsJson, print_facts, print_json, print_table, say, working
from nightloop.runs.views.format import format_scores
from nightloop.runs.workspace import Workspace, open_workspace
from nightloop.training.data.datasets import DATA_SETS

if TYPE_CHECKING:
    from nightloop.training.data.corpus import Corpus

commands = typer.Typer()
data_commands = typer.Typer(no_args_is_help=True)
commands.add_typer(data_commands, name="data", help="Work with the text that models learn from.")


@data_commands.command()
def prepare(context: typer.Context, as_json: AsJson = False) -> None:
    """Fetch, split and tokenise task.data now. `run` does this by itself when needed."""
    from nightloop.tasks.lm.ready import prepare_task
    from nightloop.training.data.baselines import count_baselines
    from nightloop.training.data.task_data import remarks_on, skipped_files

    workspace = open_workspace(context.obj)
    with working("Preparing") as report:
        task = prepare_task(workspace, report)
        report("Counting the baselines")
        baselines = count_baselines(task.corpus, task.window_shape)
    corpus = task.corpus
    if as_json:
        skipped = {kind: len(paths) for kind, paths in skipped_files(workspace, corpus).items()}
        print_json(corpus.manifest | {"folder": str(corpus.folder), "baselines": baselines, "skipped": skipped})
        return
    _print_corpus(workspace, corpus, baselines)
    for remark in remarks_on(workspace, corpus):
        say(f"\n{remark}")


def _print_corpus(workspace: Workspace, corpus: "Corpus", baselines: dict[str, float]) -> None:
    rows = []
    for split, counts in corpus.manifest["splits"].items():
        rows.append([split, f"{counts['documents']:,}", f"{counts['bytes']:,}", f"{counts['tokens']:,}"])
    print_table(["split", ">documents", ">bytes", ">tokens"], rows)
    say()
    names = [entry.path.lower() for entry in workspace.config.lm.data]
    credits = [DATA_SETS[name].credit for name in names if name in DATA_SETS]
    print_facts(
        {
            "Files": f"{corpus.manifest['files']:,}",
            "Duplicates": f"{corpus.manifest['duplicates']:,} dropped",
            "Credit": "; ".join(credits) or None,
            "Baselines": f"{format_scores(baselines)} bits per byte",
            "Stored in": corpus.folder,
        }
    )
