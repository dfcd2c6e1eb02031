# The instrument Z narrows the bounds on the effect of X on Y.
edges: |
  Z -> X
  X -> Y
  X <-> Y
path: null
