"""A user's reward file."""

import signal
import zlib


def varied(solution_str):
    return zlib.crc32(solution_str.encode()) % 1000 / 1000


def share_of_digits(solution_str):
    return sum(character in "0123456789" for character in solution_str) / 16


def _with_own_time_limit(seconds):
    def score(data_source, solution_str, ground_truth, extra_info=None):
        signal.signal(signal.SIGALRM, lambda *_: None)  # raises anywhere but on a process's main thread
        signal.alarm(seconds)
        signal.alarm(0)
        return 1

    return score


compute_score = _with_own_time_limit(5)
