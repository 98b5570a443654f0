"""The search policy under a ladder of budgets: most trials stay short, and promising candidates climb to the final one.

`policy` puts the parts together. docs/ladder.md describes them.
"""
