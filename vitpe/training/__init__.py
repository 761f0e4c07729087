"""Training and fine-tuning. Start at `train.py`, which shows a whole run, and then read `classifier.py`."""
