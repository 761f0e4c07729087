"""Which images each batch holds, and making the batches."""
