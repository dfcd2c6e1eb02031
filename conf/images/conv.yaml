# For columns of type image. docs/images.md says how to swap a network for your own.
size: 32            # pictures are resized to this many pixels a side, unless all are smaller
kinds: 16           # the groups that the encoder sorts pictures into
batch_size: 64      # shared out among the sites, each of which gets at least 8
local_steps: 10

encoder:            # from a picture to what it tells about the variables around it
  rounds: 120
  lr: 0.003
  network: {_target_: fedcm_lightning.images.networks.ConvEncoder, width: 16, pooled: true, normalised: true}

generator:          # from a kind, the parents and a style to a picture
  rounds: 250       # 0 is for effects only: no pictures are drawn
  lr: 0.003
  network: {_target_: fedcm_lightning.images.networks.ConvDecoder, width: 24}

critic:
  weight: 0.03      # of its verdict in the generator's loss
  lr: 0.002
  network: {_target_: fedcm_lightning.images.networks.ConvEncoder, width: 16, pooled: true, normalised: false}

styles:             # all that a picture shows beside its kind
  width: 24
  network: {_target_: fedcm_lightning.images.networks.ConvEncoder, width: 16, pooled: false, normalised: false}
  hidden: [256, 256, 256]  # the flow that draws new styles
  rounds: 400
  lr: 0.004
