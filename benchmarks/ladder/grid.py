"""The grid and the budgets that table.csv covers."""

from pathlib import Path

TABLE = Path(__file__).with_name("table.csv")
GRID = {
    "family": ["rnn", "attention", "recall"],
    "width": [64, 128],
    "depth": [1, 2],
    "rate": [0.004, 0.012, 0.036],
    "batch": [1, 4],
}
SECONDS = (0.75, 3.0, 12.0)
