# MVPI and the MRFT as published. docs/accuracy.md lists what still differs.
backbone:
  name: vit_base_patch16_dinov3.lvd1689m   # needs Meta's licence: see docs/licences.md
  layers: [2, 5, 8]
views: {tokens: 784, size: 14, overlap: 9, keep_aspect: false, pooling: 1.0}   # 448 pixels, 16 views of 224
mrft:
  variant: published
  members: 1
  width: 768
  heads: 8
  feed_forward: 4
  epochs: 60
  learning_rate: 0.0001
  jitter: 0.05
  swaps: 0
  memory: 0
  layer_weights: [0.4, 0.3, 0.3]
maps: {upsample: 16, sigma: 1.5, context: 0, top_k: 100}
training: {set_aside: 0}
