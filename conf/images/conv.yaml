# For columns of type image. See docs/images.md.
size: 32            # pictures are resized to this many pixels a side
kinds: 16           # the groups that the encoder sorts pictures into
batch_size: 32      # per site
local_steps: 10

encoder:
  rounds: 80
  lr: 0.003
  network: {_target_: fedcm_lightning.images.networks.ConvEncoder, width: 16}

generator:
  rounds: 150
  lr: 0.003
  network: {_target_: fedcm_lightning.images.networks.ConvDecoder, width: 16}

critic:
  weight: 0.1       # of its verdict in the generator's loss
  lr: 0.001
  network: {_target_: fedcm_lightning.images.networks.ConvEncoder, width: 8}
