"""Side-by-side benchmarks. Run them with `python -m benchmarks`."""

import os

# Read when TensorFlow is first imported; its start-up notices would bury the report.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
