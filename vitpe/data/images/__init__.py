"""Where the pixels come from: one protocol, and the kinds of storage behind it."""
