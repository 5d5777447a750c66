# OCFormer as published: an ImageNet ViT-B at 224 pixels, with its own last layer.
# For ViT-L, set backbone.name=vit_large_patch16_224.augreg_in21k_ft_in1k.
method: ocformer
backbone: {name: vit_base_patch16_224.augreg2_in21k_ft_in1k}
