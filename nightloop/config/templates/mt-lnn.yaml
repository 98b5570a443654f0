# A search around MT-LNN, with llama as the bar. Start it with `nightloop run`; run it again to carry on.
name: mt-lnn
goal: Lower the validation bits per byte.

task:
  kind: lm
  defaults: q                # the Q protocol's recipe
  # data: tinystories        # or your files, folders and globs; by default, Python code from this machine
  start: [mt-lnn, llama]     # the walk moves parts between them

budget:
  trial: 1m
  final: 8m                  # the best climb to this, and the champion is chosen at it
  total: 8h

# search:                    # to keep to MT-LNN's own fields, leave llama out of `start`, and:
#   locks:
#     domains: {"*": fixed, "mt_*": free, "workspace.*": free, "coherence.*": free}
