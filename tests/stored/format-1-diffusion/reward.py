def compute_score(solution_image):
    return solution_image.float().mean().item()
