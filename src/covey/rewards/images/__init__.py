"""Rewards for images and videos.

Each built-in one is a module's `compute_score`. Those that VeRL-Omni also has take its arguments, in its order, and
are async where its own are, so that a user's file can call them as it always has.
"""

BUILT_IN = {name: f"{__name__}.{name}:compute_score" for name in ("ocr_judge", "ocr", "jpeg", "pickscore", "unified")}
ASK_THE_JUDGE = ("ocr_judge", "unified")
