"""Decoding images and masks, image metadata and synthetic defects."""
