defaults:
  - score
  - _self_

method: pc
