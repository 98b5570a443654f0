"""Fast decoding, for every mechanism at once.

A small model's step for one token is hundreds of tiny operators, so nearly all its time goes to Python and to torch's
dispatcher. Here the model's own `decode` runs once while its operators are recorded onto a *tape*, which C then replays
for each token. A *lane* is one sequence's memory. A tape runs on several lanes at once, and reads each weight once.

`recorder.py` runs the step, `aten.py` and `operators.py` translate what it calls, `tape.py` collects the result, and
`layout.py` lays it out. `program.py` runs it for a token, and `prompt.py` for many. `reader.py` chooses between those
and the plain `decode`. `sampling.py` draws a token, `spelling.py` keeps the characters whole, and `writing.py`
reads and draws in turn.
"""
