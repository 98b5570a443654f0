"""The list of commands in `nightloop --help`, grouped by the job that they do."""

from typing import Any

from typer.core import TyperGroup

COMMANDS_BY_JOB = {
    "Set up and run a search": ("init", "doctor", "run", "resume", "restore"),
    "Keep it going in the background": ("enable", "disable", "logs"),
    "See what it found": ("status", "leaderboard", "trials", "verdicts", "show", "report", "ui"),
    "Test your own ideas": ("submit", "wait", "import", "checkout", "compare"),
    "Work with an agent": ("brief", "note", "rounds", "hook", "mcp"),
    "Prepare models and data": ("anchors", "setting", "data", "connectome", "teacher"),
    "Train and use one model": ("train", "eval", "generate", "chat", "serve", "export"),
}
"""Every command that is not hidden stands here once. docs/commands.md has the same order."""
LONGEST_SUMMARY = 200


class GroupedByJob(TyperGroup):
    """The top-level command. Typer can group commands itself, but only with Rich's help, which is slow to load."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(len(name) for names in COMMANDS_BY_JOB.values() for name in names)
        for job, names in COMMANDS_BY_JOB.items():
            rows = [(name.ljust(width), self.commands[name].get_short_help_str(LONGEST_SUMMARY)) for name in names]
            with formatter.section(job):
                formatter.write_dl(rows)
