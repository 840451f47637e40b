def compute_score(solution_str):
    return sum(solution_str.encode()) % 100 / 100
