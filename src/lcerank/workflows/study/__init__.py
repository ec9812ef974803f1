"""The paper's experiments, on any collection. `entry.study` runs them."""
