# A search over your own program. Make `run`, `metric` and `space` yours, then start it with `nightloop run`.
name: my-search              # the search, its folder runs/NAME/, and its MLflow experiment
goal: Lower the validation loss.
# target: 0.1                # finish once the champion reaches this on fresh seeds

task:
  kind: command
  run: [python, train.py, --lr, "{lr}", --seed, "{seed}"]   # no shell; "{args}" passes every --name=value
  metric: val_loss           # the last `val_loss: 0.123` that it prints is its score
  direction: minimize        # or maximize
  # protect: [evaluate.py, data/]   # what no submission may change
  # inputs: [data/]                 # large files that trials share, and only read
  # env: {OMP_NUM_THREADS: 4}

budget:
  trials: 100
  # trial: 10m               # a deadline for each run
  # final: 2h                # for a program that trains for "{budget}" seconds: the best climb to this

space:
  lr: {low: 1e-5, high: 1e-2, log: true}
  # layers: {low: 2, high: 12, step: 2}
  # optimizer: [adam, sgd]
  # momentum: {low: 0.5, high: 0.99, when: {optimizer: sgd}}

workers:
  count: auto                # one per GPU, or else one per core

# loop:                      # for `nightloop enable`, which searches in the background
#   agent: claude            # let a coding agent edit the code: claude | codex | gemini | cursor | grok
#   max_rounds: 100
