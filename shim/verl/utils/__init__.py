"""The helpers that reward and preprocessing files written for verl import. None of them imports torch."""
