"""`nightloop import`: trials that ran elsewhere guide the proposers. Start reading at `command`."""
