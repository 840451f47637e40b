"""A run explains itself: its diagnoses, and its page. Nothing here imports torch."""

PAGE = "report.html"
ADVANTAGES = "advantages"  # the folder that has a list of them for each dumped step, in the dump's order
MAX_LINES = 256  # the page looks this far into a dump
