defaults:
  - score
  - _self_

method: anchored_sp
