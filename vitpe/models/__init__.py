"""A timm ViT joined to a position scheme."""
