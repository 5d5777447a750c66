# About half the default's time, from one coarser view of the frame. Small defects suffer first.
backbone: {layers: [7]}
views: {tokens: 400, size: 64, pooling: 0.4}
mrft: {memory: 3072}
maps: {top_k: 225}
