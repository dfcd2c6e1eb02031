# Z acts on Y only through X, and a hidden cause confounds Z and Y.
edges: |
  Z -> X
  X -> Y
  Z <-> Y
path: null
