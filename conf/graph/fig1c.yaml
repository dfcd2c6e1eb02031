# FeDCM, figure 1c: figure 1b with age hidden.
edges: |
  X -> I
  I -> Y
  X <-> Y
path: null
