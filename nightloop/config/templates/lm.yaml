# A search for the best small language model. Start it with `nightloop run`; run it again to carry on.
name: best-model             # the search, its folder runs/NAME/, and its MLflow experiment
goal: Lower the validation bits per byte.
# target: 1.1                # finish once the champion reaches this on fresh seeds

task:
  kind: lm
  defaults: auto             # the recipe and the space suit the budget, the device and the text
  # data: tinystories        # or your files, folders and globs; by default, Python code from this machine
  vocab_size: 1024
  prefix: 256                # tokens that a model reads before it is scored
  output: 256                # tokens that it is scored on
  # start: [strong]          # anchors (see `nightloop anchors`), groups of them, .json settings or .py models

budget:
  trial: 30s                 # training time of most trials; or `tokens: 200000`, which a CPU repeats exactly
  final: 8m                  # the best climb to this, and the champion is chosen at it; or `final_tokens`
  total: 8h                  # running time; time switched off is not charged
  # trials: 200

# space:                     # what is tuned, in place of the default space
#   train.lr: {low: 1e-4, high: 3e-2, log: true}
#   train.batch: [1, 2, 4]

search:
  strategy: auto             # auto | mcmc | optuna | random | grid | none
  seed: 0

workers:
  count: auto                # one per GPU, or else one per core
  # address: 10.0.0.1:6379   # a Ray cluster of your own

# loop:                      # for `nightloop enable`, which searches in the background
#   agent: claude            # also let a coding agent propose: claude | codex | gemini | cursor | grok
#   max_rounds: 100
