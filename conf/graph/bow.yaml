# A hidden cause confounds X and Y, so the effect has only bounds.
edges: |
  X -> Y
  X <-> Y
path: null
