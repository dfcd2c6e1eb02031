defaults:
  - score
  - _self_

method: frugal_pc
