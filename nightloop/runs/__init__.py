"""The workspace and its loop.yaml, the ledger, and the views derived from it."""
