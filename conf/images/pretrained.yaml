# The encoder that sorts pictures into kinds is a head, or adapters too, on a frozen pretrained model. This wants a GPU.
defaults:
  - conv

size: 224

encoder:
  network:
    _target_: fedcm_lightning.images.adapters.Pretrained
    model: facebook/dinov2-small
    rank: 0         # of the adapters on its linear layers; 0 trains the head alone
    width: null     # these three are the default network's
    pooled: null
    normalised: null

generator:
  rounds: 0
