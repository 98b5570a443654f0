# nightloop run              searches the space
# nightloop submit --wait    after an edit to train.py, says whether it helps
name: sine
task:
  kind: command
  run: [python, train.py, "{args}", "--seed={seed}"]
  metric: val_loss
  direction: minimize
  root: .                    # this folder is all the code, not the repository around it
budget: {trials: 48, trial: 30s}
space:
  lr: {low: 1e-3, high: 0.3, log: true, start: 0.01}
  width: {low: 8, high: 64, step: 8}
  optimizer: [sgd, momentum]
  beta: {low: 0.5, high: 0.95, when: {optimizer: momentum}}
