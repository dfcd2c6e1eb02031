# Z is an observed common cause of X and Y.
edges: |
  Z -> X
  Z -> Y
  X -> Y
path: null
