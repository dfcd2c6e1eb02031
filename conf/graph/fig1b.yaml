# FeDCM, figure 1b: age A, symptoms X, an X-ray image I and a diagnosis Y.
edges: |
  A -> X
  A -> Y
  X -> I
  I -> Y
path: null
