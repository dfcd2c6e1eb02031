# FeDCM, figure 1d: figure 1c with a variable M that shares a hidden cause with I.
# The paper's text gives the two bidirected edges; the place of M between I and Y is our reading.
edges: |
  X -> I
  I -> M
  M -> Y
  X <-> Y
  I <-> M
path: null
