# OCFormer, for faults that are the wrong thing altogether: the most accurate settings found.
method: ocformer
backbone: {name: vit_base_patch14_reg4_dinov2.lvd142m}
ocformer: {tokens: 144, classifier: kde}
