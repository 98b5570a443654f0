# A search over language models that are nothing but a connectome. Start it with `nightloop run`.
name: fly
goal: Lower the validation bits per byte.

task:
  kind: lm
  defaults: q                # the Q protocol's recipe
  # A generated graph, so that this runs offline. It says nothing about flies. For a real brain, run
  # `nightloop connectome get larva`, write `larva` here, and give the search a new name.
  wiring: synthetic
  # data: tinystories        # or your files, folders and globs; by default, Python code from this machine
  prefix: 1
  output: 32                 # so the context is 32 tokens
  start: [fly-pure]          # `fly` adds the hybrids, which have attention too

budget:
  trial: 30s
  final: 8m                  # the best climb to this, and the champion is chosen at it
  total: 8h

space:
  train.lr: {low: 5e-4, high: 2e-2, log: true, start: 4e-3}
  train.embedding_lr: {low: 4e-3, high: 1e-1, log: true}
  train.batch: 32            # the sweep kernel takes 32 windows at a time

search:
  locks:
    domains:                 # what the walk may change
      "*": fixed
      connectome.rank: [32, 64, 128, 256]
      connectome.neuron: [spiking, rate]
      connectome.sweeps: [1, 2, 3]
      connectome.input_ports: [all, real, random]
      connectome.output_ports: [all, real, random]
      # connectome.wiring: [real, shuffled, none]
