# FeDCM, appendix A.5: the effect of Z on Y has only bounds.
edges: |
  Z -> W
  Z -> I
  W -> Y
  I -> Y
  Z <-> Y
  Z <-> W
path: null
