# nightloop run                            searches the space
# nightloop submit --set trees=40 --wait   says whether a point of your own is better
name: digits
task:
  kind: python
  call: train:objective
  metric: accuracy
  direction: maximize
  constraints: {latency_ms: {max: 2}}
  root: .                    # this folder is all the code, not the repository around it
budget: {trials: 60, trial: 30s}
space:
  forest: [random_forest, extra_trees]
  trees: {low: 2, high: 200, log: true, start: 5}
  depth: {low: 2, high: 24, start: 6}
  features: {low: 0.05, high: 0.6, log: true}
