# A larger backbone on a finer grid, for a GPU: about eight times the default's work.
backbone: {name: vit_base_patch14_reg4_dinov2.lvd142m}
views: {tokens: 1600, size: 22, overlap: 4}
mrft: {memory: 16384}
maps: {top_k: 900}
