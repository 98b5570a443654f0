# nightloop run                       trains model.py beside an anchor
# nightloop submit model.py --wait    after an edit, says whether it helps
name: own-model
task:
  kind: lm
  start: [llama, model.py]
budget: {trial: 5s}
search: {strategy: none}     # auto would go on to tune their recipes, and to edit llama
