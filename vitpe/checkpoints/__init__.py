"""SOURCE in, timm folder out, with one small reader per foreign format."""
