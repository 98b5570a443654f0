# What `make run` searches: about five minutes on two cores. `nightloop init` writes a fuller, commented file.
name: first-search
goal: Lower the validation bits per byte.
task:
  kind: lm
  # data: my-text/           # by default, Python code from this machine
  start: [llama, nanochat, rnn]   # none has recall, so that you can watch the search find a gain
budget:
  trial: 15s
  total: 5m
