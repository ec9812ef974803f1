"""One module per command, with `add_arguments` and `run_command`. The module's docstring is its `--help` line.

The library's names are imported on first use, so each command imports only what it runs.
"""

# In `--help` order: the end-to-end commands, then the individual stages of `fit`.
COMMAND_NAMES = (
    *("fit", "demo", "check", "serve", "ask", "export", "study"),
    *("index", "search", "mine", "train", "rerank", "fuse", "eval"),
)
