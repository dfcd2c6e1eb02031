# The effect of X on Y is identifiable, though neither by the back door nor by the front door.
edges: |
  W -> Z
  Z -> X
  X -> Y
  W <-> X
  W <-> Y
path: null
